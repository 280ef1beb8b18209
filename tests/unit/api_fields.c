// What a body's fields become, for a model without a tokenizer.
#include <string.h>

#include "engine/api/request.h"
#include "tests/support/harness.h"

static const struct served_model model = {
    .name = "m",
    .facts =
        {.vocabulary_size = 100,
         .max_model_len = 20,
         .defaults = {.temperature = 0.5F, .top_p = 0.75F, .top_k = 7, .repetition_penalty = 2}},
};

static struct request request;
static struct problem problem;

static int forget_request(void **state)
{
    request_free(&request);
    request = (struct request){.kind = REQUEST_COMPLETION};
    problem = (struct problem){0};
    return 0;
}

static void read_body(const char *body)
{
    forget_request(NULL);
    request_read(&request, &model, body, strlen(body), &problem);
}

// Of two equal keys the later counts, so `fields` may have another prompt. ' stands for ".
static void read_fields(const char *fields)
{
    char body[1024];
    snprintf(body, sizeof body, "{'prompt':[1,2],%s}", fields);
    for (char *quote = strchr(body, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    read_body(body);
}

static void accept_fields(const char *fields)
{
    read_fields(fields);
    assert_string_equal(problem.message, "");
}

static void absent_and_null_fields_take_the_checkpoints_defaults(void **state)
{
    accept_fields("'temperature':null,'seed':null,'stop':null,'logprobs':null");
    assert_memory_equal(&request.sampling, &model.facts.defaults, sizeof request.sampling);
    assert_false(request.has_seed);
    assert_int_equal(request.n, 1);
    assert_int_equal(request.prompts[0].max_tokens, 16);
}

static void each_field_reaches_its_own_place(void **state)
{
    accept_fields("'temperature':1.5,'top_p':0.25,'min_p':0.125,'top_k':3.0,'seed':-1,"
                  "'presence_penalty':-1,'frequency_penalty':0.5,'repetition_penalty':1.25,"
                  "'logprobs':4,'logit_bias':{'99':-100},'stop_token_ids':[0,9],'min_tokens':2,"
                  "'max_tokens':18,'ignore_eos':true,'priority':-3,'cache_salt':'s','n':2");
    const struct sampling *got = &request.sampling;
    float numbers[] = {got->temperature,
                       got->top_p,
                       got->min_p,
                       got->presence_penalty,
                       got->frequency_penalty,
                       got->repetition_penalty};
    float expected[] = {1.5F, 0.25F, 0.125F, -1, 0.5F, 1.25F};
    assert_memory_equal(numbers, expected, sizeof numbers);
    assert_true(got->top_k == 3 && got->top_count == 4 && got->wants_logprobs);
    assert_true(request.has_seed && got->seed == UINT64_MAX);
    struct token_bias bias = {99, -100};
    uint32_t stop_tokens[] = {0, 9};
    assert_memory_equal(request.biases.data, &bias, sizeof bias);
    assert_memory_equal(request.stop_tokens.data, stop_tokens, sizeof stop_tokens);
    assert_true(request.min_tokens == 2 && request.prompts[0].max_tokens == 18);
    assert_true(request.ignores_eos && request.priority == -3 && request.n == 2);
    assert_string_equal(request.cache_salt, "s");
}

static void edge_values_become_what_the_engine_takes(void **state)
{
    accept_fields("'top_k':-1,'temperature':1e-30");
    assert_true(request.sampling.top_k == 0 && request.sampling.temperature == 0);
    accept_fields("'top_p':0");
    assert_true(request.sampling.temperature == 0 && request.sampling.top_p == 1);
    accept_fields("'prompt':[[1],[1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7,8,9,1]]");
    assert_true(request.prompts[0].max_tokens == 16 && request.prompts[1].max_tokens == 1);
    accept_fields("'min_tokens':17");
    assert_int_equal(request.prompts[0].max_tokens, 17);
}

static void neutral_values_and_labels_pass(void **state)
{
    accept_fields("'model':'m','best_of':1,'suffix':'','response_format':{'type':'text'},"
                  "'length_penalty':1.0,'use_beam_search':false,'guided_json':null,'stop':[''],"
                  "'user':'u','metadata':{'a':'b'},'store':true,'never_heard_of':null,"
                  "'stream_options':{'include_obfuscation':false}");
    accept_fields("'n':3,'best_of':3");
}

static const struct {
    const char *fields;
    const char *param;
    enum problem_kind kind;
} refusals[] = {
    {"'model':'other'", "model", PROBLEM_NO_MODEL},
    {"'model':'m\\u0000'", "model", PROBLEM_BAD_VALUE},
    {"'prompt':null", "prompt", PROBLEM_MISSING},
    {"'prompt':7", "prompt", PROBLEM_BAD_TYPE},
    {"'prompt':[]", "prompt", PROBLEM_BAD_VALUE},
    {"'prompt':[100]", "prompt", PROBLEM_BAD_VALUE},
    {"'prompt':[4294967297]", "prompt", PROBLEM_BAD_VALUE},
    {"'prompt':[1,'a']", "prompt", PROBLEM_BAD_TYPE},
    {"'prompt':[[1],[-1]]", "prompt[1]", PROBLEM_BAD_VALUE},
    {"'prompt':'text'", "prompt", PROBLEM_UNSUPPORTED},
    {"'prompt':[1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9,0]", "prompt", PROBLEM_TOO_LONG},
    {"'prompt':[[1],[1],[1],[1],[1],[1],[1],[1],[1]],'n':128", "prompt", PROBLEM_BAD_VALUE},
    {"'max_tokens':19", "max_tokens", PROBLEM_TOO_LONG},
    {"'max_tokens':0", "max_tokens", PROBLEM_BAD_VALUE},
    {"'max_tokens':1.5", "max_tokens", PROBLEM_BAD_TYPE},
    {"'max_tokens':2,'min_tokens':3", "min_tokens", PROBLEM_BAD_VALUE},
    {"'n':129", "n", PROBLEM_BAD_VALUE},
    {"'n':true", "n", PROBLEM_BAD_TYPE},
    {"'seed':1e300", "seed", PROBLEM_BAD_TYPE},
    {"'temperature':-0.1", "temperature", PROBLEM_BAD_VALUE},
    {"'temperature':'1'", "temperature", PROBLEM_BAD_TYPE},
    {"'top_p':1.1", "top_p", PROBLEM_BAD_VALUE},
    {"'top_k':-2", "top_k", PROBLEM_BAD_VALUE},
    {"'repetition_penalty':0", "repetition_penalty", PROBLEM_BAD_VALUE},
    {"'logprobs':21", "logprobs", PROBLEM_BAD_VALUE},
    {"'logit_bias':{'100':1}", "logit_bias", PROBLEM_BAD_VALUE},
    {"'logit_bias':{'01':1}", "logit_bias", PROBLEM_BAD_VALUE},
    {"'logit_bias':{'1':101}", "logit_bias", PROBLEM_BAD_VALUE},
    {"'stop':[1]", "stop", PROBLEM_BAD_TYPE},
    {"'stop':'x'", "stop", PROBLEM_UNSUPPORTED},
    {"'stop_token_ids':[100]", "stop_token_ids", PROBLEM_BAD_VALUE},
    {"'cache_salt':''", "cache_salt", PROBLEM_BAD_VALUE},
    {"'cache_salt':'a\\u0000b'", "cache_salt", PROBLEM_BAD_VALUE},
    {"'stream':1", "stream", PROBLEM_BAD_TYPE},
    {"'stream_options':{'x':1}", "stream_options.x", PROBLEM_UNKNOWN_FIELD},
    {"'echo':true,'logprobs':0", "echo", PROBLEM_UNSUPPORTED},
    {"'best_of':2", "best_of", PROBLEM_UNSUPPORTED},
    {"'suffix':'x'", "suffix", PROBLEM_UNSUPPORTED},
    {"'response_format':{'type':'json_object'}", "response_format", PROBLEM_UNSUPPORTED},
    {"'guided_regex':'a'", "guided_regex", PROBLEM_UNSUPPORTED},
    {"'temprature':1", "temprature", PROBLEM_UNKNOWN_FIELD},
};

static void a_wrong_field_is_named(void **state)
{
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        read_fields(refusals[i].fields);
        if (problem.kind != refusals[i].kind || strcmp(problem.param, refusals[i].param) != 0) {
            fail_msg("%s gave kind %d: %s", refusals[i].fields, problem.kind, problem.message);
        }
    }
}

static void read_nested(int depth)
{
    struct buffer fields = {0};
    buffer_printf(&fields, "'user':'\\'[[[[','metadata':");
    for (int i = 0; i < 2 * (depth - 1); i++) {
        buffer_printf(&fields, "%c", i < depth - 1 ? '[' : ']');
    }
    read_fields(fields.data);
    buffer_free(&fields);
}

static void a_body_is_an_object_of_bounded_depth(void **state)
{
    static const char *const bodies[] = {"", "[]", "{", "{} x", "{\"a\":NaN}", "{\"a\":\"\xff\"}"};
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        read_body(bodies[i]);
        assert_int_equal(problem.kind, PROBLEM_BAD_JSON);
    }
    assert_non_null(strstr(problem.message, "not UTF-8"));
    read_nested(MAX_JSON_DEPTH);
    assert_string_equal(problem.message, "");
    read_nested(MAX_JSON_DEPTH + 1);
    assert_non_null(strstr(problem.message, "nested more than 64 deep"));
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(absent_and_null_fields_take_the_checkpoints_defaults),
        cmocka_unit_test(each_field_reaches_its_own_place),
        cmocka_unit_test(edge_values_become_what_the_engine_takes),
        cmocka_unit_test(neutral_values_and_labels_pass),
        cmocka_unit_test(a_wrong_field_is_named),
        cmocka_unit_test(a_body_is_an_object_of_bounded_depth),
    };
    return cmocka_run_group_tests(tests, NULL, forget_request);
}
