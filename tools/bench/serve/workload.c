#include "tools/bench/serve/workload.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "base/status.h"

// So common that a tokenizer is likely to have one token for each, with its space.
static const char *const words[] = {
    " time",    " year",    " people",   " way",    " day",      " man",     " thing",   " woman",
    " life",    " child",   " world",    " school", " state",    " family",  " student", " group",
    " country", " problem", " hand",     " part",   " place",    " case",    " week",    " company",
    " system",  " program", " question", " work",   " number",   " night",   " point",   " home",
    " water",   " room",    " mother",   " area",   " money",    " story",   " fact",    " month",
    " book",    " eye",     " job",      " word",   " business", " issue",   " side",    " kind",
    " head",    " house",   " service",  " friend", " father",   " power",   " hour",    " game",
    " line",    " end",     " member",   " law",    " car",      " city",    " name",    " team",
    " minute",  " idea",    " body",     " back",   " face",     " level",   " office",  " door",
    " health",  " person",  " art",      " war",    " history",  " party",   " result",  " change",
    " morning", " reason",  " girl",     " moment", " air",      " teacher", " force",   " good",
    " new",     " first",   " last",     " long",   " great",    " little",  " old",     " big",
    " high",    " small",   " large",    " next",   " early",    " young",   " few",     " public",
    " bad",     " same",    " able",     " red",    " green",    " blue",    " white",   " dark",
    " light",   " open",    " close",    " run",    " walk",     " read",    " write",   " find",
    " give",    " take",    " make",     " keep",   " hold",     " turn",    " move",    " play"};

// Every id has a comma in front, which the request leaves off the first.
void prompt_add_id(struct buffer *prompt, uint64_t id)
{
    buffer_printf(prompt, ",%" PRIu64, id);
}

void prompt_add_text(struct buffer *prompt, const json_t *text)
{
    char *quoted = json_dumps(text, JSON_ENCODE_ANY);
    if (quoted) {
        buffer_append(prompt, quoted + 1, strlen(quoted) - 2);
    } else {
        prompt->failed = true;
    }
    free(quoted);
}

static void add_random_tokens(struct conversation *conversation, const struct workload *workload,
                              uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        uint64_t place[] = {workload->seed, conversation->index, conversation->drawn_tokens++};
        uint64_t draw = XXH3_64bits(place, sizeof place);
        if (workload->uses_token_ids) {
            prompt_add_id(&conversation->prompt, draw % workload->vocabulary_size);
        } else {
            const char *word = words[draw % COUNT_OF(words)];
            buffer_append(&conversation->prompt, word, strlen(word));
        }
    }
}

kvf_status conversation_start(struct conversation *conversation, const struct workload *workload,
                              uint64_t index)
{
    *conversation = (struct conversation){.index = index};
    add_random_tokens(conversation, workload, workload->context_tokens);
    conversation->context_bytes = conversation->prompt.size;
    if (workload->has_documents) {
        add_random_tokens(conversation, workload, workload->input_tokens);
    }
    return conversation->prompt.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void conversation_advance(struct conversation *conversation, const struct workload *workload,
                          const struct buffer *answer)
{
    if (workload->has_documents) {
        conversation->prompt.size = conversation->context_bytes;
    } else {
        buffer_append(&conversation->prompt, answer->data, answer->size);
    }
    add_random_tokens(conversation, workload, workload->input_tokens);
    conversation->turn++;
}

kvf_status conversation_write_request(const struct conversation *conversation,
                                      const struct workload *workload, const char *model,
                                      struct buffer *body)
{
    const struct buffer *prompt = &conversation->prompt;
    json_t *name = json_string(model);
    if (!name) {
        return FAIL(KVF_INVALID, "--model is not UTF-8");
    }
    buffer_clear(body);
    buffer_printf(body, "{\"model\":\"");
    prompt_add_text(body, name);
    json_decref(name);
    buffer_printf(body,
                  "\",\"max_tokens\":%" PRIu64 ",\"temperature\":0,\"stream\":true,"
                  "\"stream_options\":{\"include_usage\":true},%s",
                  workload->output_tokens, workload->allows_eos ? "" : "\"ignore_eos\":true,");
    if (workload->uses_token_ids) {
        buffer_printf(body, "\"return_token_ids\":true,\"prompt\":[");
        buffer_append(body, (const char *)prompt->data + 1, prompt->size - 1);
        buffer_printf(body, "]}");
    } else {
        buffer_printf(body, "\"prompt\":\"");
        buffer_append(body, prompt->data, prompt->size);
        buffer_printf(body, "\"}");
    }
    return body->failed || prompt->failed ? FAIL_NO_MEMORY() : KVF_OK;
}
