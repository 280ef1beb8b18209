#include <stdlib.h>

#include "base/status.h"
#include "engine/tokenizer/added.h"
#include "engine/tokenizer/fields.h"

static struct added_token *find(const struct added_tokens *added, const char *content)
{
    const json_t *place = json_object_get(added->places, content);
    return place ? (struct added_token *)added->tokens.data + json_integer_value(place) : NULL;
}

const struct added_token *added_find(const struct added_tokens *added, const char *content)
{
    return find(added, content);
}

static struct added_token *add(struct added_tokens *added, const struct vocabulary *vocabulary,
                               struct span content)
{
    json_int_t place = (json_int_t)BUFFER_COUNT(added->tokens, struct added_token);
    struct added_token *token = buffer_extend(&added->tokens, sizeof *token);
    if (!token) {
        return NULL;
    }
    *token = (struct added_token){.id = vocabulary_find(vocabulary, content)};
    if (token->id == NO_TOKEN) {
        token->id = vocabulary->count + added->new_count++;
    }
    buffer_append(&token->content, content.text, content.size);
    added->places = added->places ? added->places : json_object();
    bool is_placed = json_object_set_new(added->places, content.text, json_integer(place)) == 0;
    return is_placed && !token->content.failed ? token : NULL;
}

static kvf_status read_flags(struct added_token *token, const json_t *object)
{
    bool is_special = false;
    TRY(setting_switch(object, "special", &is_special));
    token->is_special |= is_special;
    token->is_normalized = !is_special;
    token->is_single_word = false;
    token->strips_left = false;
    token->strips_right = false;
    TRY(setting_switch(object, "normalized", &token->is_normalized));
    TRY(setting_switch(object, "single_word", &token->is_single_word));
    TRY(setting_switch(object, "lstrip", &token->strips_left));
    return setting_switch(object, "rstrip", &token->strips_right);
}

kvf_status added_read(struct added_tokens *added, const struct vocabulary *vocabulary,
                      const json_t *object)
{
    struct span content;
    if (field_text(object, "content", &content) != KVF_OK) {
        return FAIL(KVF_CORRUPT, "an added token's %s", kvf_last_error());
    }
    if (strlen(content.text) != content.size) {
        return FAIL(KVF_UNSUPPORTED, "an added token with a NUL in it is not supported");
    }
    if (content.size == 0) {
        return KVF_OK;
    }
    struct added_token *token = find(added, content.text);
    token = token ? token : add(added, vocabulary, content);
    return token ? read_flags(token, object) : FAIL_NO_MEMORY();
}

static kvf_status append_piece(void *buffer, struct span piece, bool opens_text)
{
    (void)opens_text;
    buffer_append(buffer, piece.text, piece.size);
    return KVF_OK;
}

static kvf_status enter(struct added_index *index, struct added_token *token,
                        const struct steps *steps)
{
    struct steps_run run = {.steps = steps, .handle = append_piece, .context = &token->sought};
    kvf_status status = steps_run(&run, span_of_buffer(&token->content), true);
    steps_run_free(&run);
    TRY(status);
    if (token->sought.size > 0) {
        index->is_first_byte[*(const uint8_t *)token->sought.data] = true;
        BUFFER_PUSH(&index->tokens, token);
    }
    return token->sought.failed || index->tokens.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static int compare_sought(const void *left, const void *right)
{
    const struct added_token *a = *(const struct added_token *const *)left;
    const struct added_token *b = *(const struct added_token *const *)right;
    int order = memcmp(a->sought.data, b->sought.data, MIN(a->sought.size, b->sought.size));
    if (order == 0) {
        order = (a->sought.size > b->sought.size) - (a->sought.size < b->sought.size);
    }
    return order != 0 ? order : (a > b) - (a < b);
}

static void sort(struct added_index *index)
{
    if (index->tokens.size > 0) {
        qsort(index->tokens.data, BUFFER_COUNT(index->tokens, struct added_token *),
              sizeof(struct added_token *), compare_sought);
    }
}

kvf_status added_finish(struct added_tokens *added, const struct steps *normalizer)
{
    static const struct steps no_steps;
    struct added_token *tokens = added->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(added->tokens, struct added_token); i++) {
        TRY(tokens[i].is_normalized ? enter(&added->normalized, &tokens[i], normalizer)
                                    : enter(&added->raw, &tokens[i], &no_steps));
    }
    sort(&added->raw);
    sort(&added->normalized);
    return KVF_OK;
}

void added_free(struct added_tokens *added)
{
    struct added_token *tokens = added->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(added->tokens, struct added_token); i++) {
        buffer_free(&tokens[i].content);
        buffer_free(&tokens[i].sought);
    }
    buffer_free(&added->tokens);
    json_decref(added->places);
    buffer_free(&added->raw.tokens);
    buffer_free(&added->normalized.tokens);
}
