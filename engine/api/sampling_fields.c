#include "engine/api/sampling_fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_TEMPERATURE 2
#define GREEDY_TEMPERATURE 1e-5F // logits divided by much less overflow
#define MAX_PENALTY 2
#define MIN_REPETITION_PENALTY 0.01
#define MAX_REPETITION_PENALTY 100
#define MAX_BIAS 100

static void read_distribution(struct sampling *sampling, uint32_t vocabulary_size,
                              struct fields *fields)
{
    sampling->temperature =
        field_number(fields, "temperature", 0, MAX_TEMPERATURE, sampling->temperature);
    sampling->top_p = field_number(fields, "top_p", 0, 1, sampling->top_p);
    sampling->min_p = field_number(fields, "min_p", 0, 1, sampling->min_p);
    int64_t top_k = field_integer(fields, "top_k", -1, INT32_MAX, sampling->top_k);
    sampling->top_k = top_k > 0 && top_k < vocabulary_size ? (uint32_t)top_k : 0;
    if (sampling->temperature < GREEDY_TEMPERATURE || sampling->top_p == 0) {
        sampling->temperature = 0;
        sampling->top_p = 1;
    }
    sampling->presence_penalty = field_number(fields, "presence_penalty", -MAX_PENALTY, MAX_PENALTY,
                                              sampling->presence_penalty);
    sampling->frequency_penalty = field_number(fields, "frequency_penalty", -MAX_PENALTY,
                                               MAX_PENALTY, sampling->frequency_penalty);
    sampling->repetition_penalty =
        field_number(fields, "repetition_penalty", MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY,
                     sampling->repetition_penalty);
}

static void read_logprobs(struct request *request, struct fields *fields)
{
    struct sampling *sampling = &request->sampling;
    if (request->kind == REQUEST_COMPLETION) {
        int64_t count = field_integer(fields, "logprobs", 0, MAX_TOP_LOGPROBS, -1);
        sampling->wants_logprobs = count >= 0;
        sampling->top_count = (uint32_t)MAX(count, 0);
        return;
    }
    sampling->wants_logprobs = field_bool(fields, "logprobs", false);
    sampling->top_count = (uint32_t)field_integer(fields, "top_logprobs", 0, MAX_TOP_LOGPROBS, 0);
    if (sampling->top_count > 0 && !sampling->wants_logprobs) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, "top_logprobs",
                    "needs 'logprobs' to be true");
    }
}

// Without signs and leading zeros, so that two keys cannot name one token.
static bool parse_token_id(const char *text, uint32_t vocabulary_size, uint32_t *token)
{
    size_t digits = strspn(text, "0123456789");
    unsigned long long id = strtoull(text, NULL, 10);
    *token = (uint32_t)id;
    return digits > 0 && !text[digits] && (digits == 1 || *text != '0') && id < vocabulary_size;
}

static void read_biases(struct request *request, uint32_t vocabulary_size, struct fields *fields)
{
    json_t *biases = field_typed(fields, "logit_bias", JSON_OBJECT);
    if (json_object_size(biases) > MAX_LISTED_TOKENS) {
        problem_set(fields->problem, PROBLEM_BAD_VALUE, "logit_bias", "may name at most %d tokens",
                    MAX_LISTED_TOKENS);
        return;
    }
    const char *key;
    json_t *value;
    json_object_foreach(biases, key, value) {
        struct token_bias bias = {0};
        if (!parse_token_id(key, vocabulary_size, &bias.token)) {
            problem_set(fields->problem, PROBLEM_BAD_VALUE, "logit_bias",
                        "has the key '%.40s', which is not a token id from 0 to %u", key,
                        vocabulary_size - 1);
        } else if (!json_is_number(value) || fabs(json_number_value(value)) > MAX_BIAS) {
            problem_set(fields->problem, PROBLEM_BAD_VALUE, "logit_bias",
                        "must give token %u a number from %d to %d", bias.token, -MAX_BIAS,
                        MAX_BIAS);
        } else {
            bias.bias = (float)json_number_value(value);
            BUFFER_PUSH(&request->biases, bias);
        }
    }
    if (request->biases.failed) {
        problem_set_no_memory(fields->problem);
    }
}

// An empty string stops nothing.
static void add_stop(struct stops *stops, const json_t *stop, struct problem *problem)
{
    size_t size_bytes = json_string_length(stop);
    if (!json_is_string(stop)) {
        problem_set(problem, PROBLEM_BAD_TYPE, "stop", "must be a string or an array of strings");
    } else if (size_bytes > MAX_STOP_BYTES || stops->count == MAX_STOPS) {
        problem_set(problem, PROBLEM_BAD_VALUE, "stop",
                    "may have at most %d strings of at most %d bytes", MAX_STOPS, MAX_STOP_BYTES);
    } else if (size_bytes > 0 && !stops_add(stops, json_string_value(stop), size_bytes)) {
        problem_set_no_memory(problem);
    }
}

static void read_endings(struct request *request, const struct served_model *model,
                         struct fields *fields)
{
    json_t *stop = field_any(fields, "stop");
    if (stop && !json_is_array(stop)) {
        add_stop(&request->stops, stop, fields->problem);
    }
    for (size_t i = 0; i < json_array_size(stop); i++) {
        add_stop(&request->stops, json_array_get(stop, i), fields->problem);
    }
    if (request->stops.count > 0 && !model->tokenizer) {
        problem_set(fields->problem, PROBLEM_UNSUPPORTED, "stop",
                    "needs a tokenizer, and this server has none: use 'stop_token_ids'");
    }
    request->stops.stay_in_text = field_bool(fields, "include_stop_str_in_output", false);
    read_token_ids(field_array(fields, "stop_token_ids", MAX_LISTED_TOKENS), "stop_token_ids",
                   model->facts.vocabulary_size, &request->stop_tokens, fields->problem);
    request->min_tokens = (uint32_t)field_integer(fields, "min_tokens", 0, INT32_MAX, 0);
    request->ignores_eos = field_bool(fields, "ignore_eos", false);
}

void read_sampling_fields(struct request *request, const struct served_model *model,
                          struct fields *fields)
{
    request->sampling = model->facts.defaults;
    request->has_seed = field_any(fields, "seed") != NULL;
    request->sampling.seed = (uint64_t)field_integer(fields, "seed", INT64_MIN, INT64_MAX, 0);
    read_distribution(&request->sampling, model->facts.vocabulary_size, fields);
    read_logprobs(request, fields);
    read_biases(request, model->facts.vocabulary_size, fields);
    read_endings(request, model, fields);
}
