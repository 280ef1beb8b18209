#include "engine/api/choice.h"

void choice_start(struct choice *choice, const struct request *request,
                  const struct served_model *model, uint32_t index)
{
    *choice = (struct choice){
        .request = request,
        .prompt = &request->prompts[index / request->n],
        .index = index,
        .detokenizer = {.tokenizer = model->tokenizer,
                        .continues_text = request->kind == REQUEST_COMPLETION},
        .parser = {.ends_at_first_call = request->ends_at_first_call},
    };
}

// Some tokenizers count the tags as special tokens, which are usually left out.
static bool is_call_tag(const struct choice *choice, uint32_t token)
{
    const struct tokenizer *tokenizer = choice->detokenizer.tokenizer;
    uint32_t tag = 0;
    return choice->request->parses_calls &&
           ((tokenizer_find(tokenizer, TOOL_CALL_OPEN, &tag) && tag == token) ||
            (tokenizer_find(tokenizer, TOOL_CALL_CLOSE, &tag) && tag == token));
}

static void pass_released(struct choice *choice)
{
    struct buffer *released = &choice->released;
    if (choice->request->parses_calls) {
        tool_parser_push(&choice->parser, released->data, released->size, &choice->text);
    } else {
        buffer_append(&choice->text, released->data, released->size);
    }
    released->size = 0;
}

// True if a stop string ends the text.
static bool pass_spelled(struct choice *choice)
{
    const struct request *request = choice->request;
    const char *text = choice->spelled.data;
    for (size_t i = 0; i < choice->spelled.size; i++) {
        choice->character_count += (text[i] & 0xc0) != 0x80;
    }
    bool is_stopped =
        stop_search_push(&choice->search, &request->stops, text, choice->spelled.size,
                         choice->token_count > request->min_tokens, &choice->released);
    choice->spelled.size = 0;
    pass_released(choice);
    return is_stopped;
}

static void release_held(struct choice *choice)
{
    stop_search_finish(&choice->search, &choice->released);
    pass_released(choice);
    tool_parser_finish(&choice->parser, &choice->text);
}

// True if the text ends the choice.
static bool take_text(struct choice *choice, const struct engine_event *event)
{
    const struct request *request = choice->request;
    uint32_t token = event->drawn.token;
    if (event->finish != FINISH_STOP || request->stops.stay_in_text) {
        choice->detokenizer.keeps_special = request->keeps_special || is_call_tag(choice, token);
        detokenizer_push(&choice->detokenizer, token, &choice->spelled);
    }
    if (event->finish != FINISH_NONE) {
        detokenizer_finish(&choice->detokenizer, &choice->spelled);
    }
    return pass_spelled(choice) || tool_parser_has_ended(&choice->parser);
}

bool choice_take(struct choice *choice, const struct engine_event *event)
{
    ASSERT(!choice->finish_reason);
    if (choice->token_count++ == 0) {
        choice->cached = event->cached;
    }
    choice->has_news = true;
    BUFFER_PUSH(&choice->tokens, event->drawn.token);
    if (choice->request->sampling.wants_logprobs) {
        struct scored_token score = {event->drawn, choice->character_count};
        BUFFER_PUSH(&choice->scores, score);
    }
    bool is_stopped = choice->detokenizer.tokenizer && take_text(choice, event);
    if (is_stopped || event->finish != FINISH_NONE) {
        release_held(choice);
        if (is_stopped || event->finish == FINISH_STOP) {
            choice->finish_reason = choice->parser.calls ? "tool_calls" : "stop";
        } else {
            choice->finish_reason = "length";
        }
    }
    return !choice->text.failed && !choice->tokens.failed && !choice->scores.failed &&
           !choice->spelled.failed && !choice->released.failed;
}

void choice_flush(struct choice *choice)
{
    if (!choice->finish_reason) {
        release_held(choice);
        choice->has_news |= choice->text.size > 0 ||
                            json_array_size(choice->parser.calls) > choice->given_call_count;
    }
}

struct choice choice_part(const struct choice *choice, size_t max_scores)
{
    struct choice part = *choice;
    if (BUFFER_COUNT(choice->scores, struct scored_token) > max_scores) {
        part.tokens.size = MIN(part.tokens.size, max_scores * sizeof(uint32_t));
        part.scores.size = max_scores * sizeof(struct scored_token);
        part.finish_reason = NULL;
    }
    return part;
}

void choice_mark_given(struct choice *choice, const struct choice *part)
{
    choice->text.size = 0;
    buffer_drop_front(&choice->tokens, part->tokens.size);
    buffer_drop_front(&choice->scores, part->scores.size);
    choice->given_call_count = json_array_size(choice->parser.calls);
    choice->has_news = choice->scores.size > 0;
    choice->has_begun = true;
}

void choice_free(struct choice *choice)
{
    buffer_free(&choice->text);
    buffer_free(&choice->tokens);
    buffer_free(&choice->scores);
    buffer_free(&choice->spelled);
    buffer_free(&choice->released);
    stop_search_free(&choice->search);
    tool_parser_free(&choice->parser);
}
