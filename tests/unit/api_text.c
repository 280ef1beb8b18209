// Stop strings and tool calls, wherever the text is cut into pieces.
#include <string.h>

#include "engine/api/json.h"
#include "engine/api/stops.h"
#include "engine/api/tool_calls.h"
#include "kernels/model/noise.h"
#include "tests/support/harness.h"

#define CALL(body) TOOL_CALL_OPEN body TOOL_CALL_CLOSE

static void assert_holds(const struct buffer *buffer, const char *text, size_t size_bytes)
{
    assert_false(buffer->failed);
    assert_int_equal(buffer->size, size_bytes);
    assert_memory_equal(size_bytes > 0 ? buffer->data : "", text, size_bytes);
}

static void make_letters(char *text, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++) {
        text[i] = (char)('a' + noise_bits(seed, i) % 2);
    }
}

// The length of the longest start of a stop string that ends the text; whole ones only, if asked.
static size_t longest_at_end(const struct stops *stops, const char *text, size_t size, bool whole)
{
    size_t longest = 0;
    for (const struct stop *stop = stops->items; stop < stops->items + stops->count; stop++) {
        for (size_t n = whole ? stop->size_bytes : 1; n <= MIN(size, stop->size_bytes); n++) {
            longest = memcmp(text + size - n, stop->text, n) == 0 ? MAX(longest, n) : longest;
        }
    }
    return longest;
}

static bool search_as_plainly(const struct stops *stops, const char *text, size_t size, size_t step)
{
    struct stop_search search = {0};
    struct buffer out = {0};
    size_t end = 0;
    size_t found = 0;
    while (end < size && found == 0) {
        bool is_stopped = stop_search_push(&search, stops, text + end, step, true, &out);
        for (size_t i = 0; i < step && found == 0; i++) {
            found = longest_at_end(stops, text, ++end, true);
        }
        assert_int_equal(is_stopped, found > 0);
        size_t withheld = found > 0 ? found : longest_at_end(stops, text, end, false);
        assert_holds(&out, text, stops->stay_in_text ? end : end - withheld);
    }
    stop_search_finish(&search, &out);
    assert_holds(&out, text, stops->stay_in_text ? end : end - found);
    stop_search_free(&search);
    buffer_free(&out);
    return found > 0;
}

static void stops_are_found_and_held_back_as_a_plain_search_says(void **state)
{
    enum {
        CASES = 4000
    };
    size_t stopped_count = 0;
    for (uint64_t seed = 0; seed < CASES; seed++) {
        char text[24];
        struct stops stops = {.stay_in_text = seed % 5 == 0};
        for (uint64_t i = 0; i <= seed % 3; i++) {
            size_t size = 2 + noise_bits(seed, i) % 8;
            make_letters(text, size, noise_bits(seed, 10 + i));
            assert_true(stops_add(&stops, text, size));
        }
        make_letters(text, sizeof text, noise_bits(seed, 20));
        stopped_count += search_as_plainly(&stops, text, sizeof text, 1 + seed % 4);
        stops_free(&stops);
    }
    assert_in_range(stopped_count, CASES / 10, CASES - CASES / 10);
}

static void a_stop_that_comes_too_early_is_text_and_may_overlap_a_later_one(void **state)
{
    struct stops stops = {0};
    struct stop_search search = {0};
    struct buffer out = {0};
    assert_true(stops_add(&stops, "aba", 3));
    assert_false(stop_search_push(&search, &stops, "xaba", 4, false, &out));
    assert_true(stop_search_push(&search, &stops, "bay", 3, true, &out));
    assert_holds(&out, "xab", 3);
    stop_search_free(&search);
    stops_free(&stops);
    buffer_free(&out);
}

// `calls` is like "f{}g{}": names and arguments, run together.
static void assert_parsed(const char *text, const char *content, const char *calls)
{
    size_t size = strlen(text);
    for (size_t step = 1; step <= size; step++) {
        struct tool_parser parser = {0};
        struct buffer out = {0};
        for (size_t at = 0; at < size; at += step) {
            tool_parser_push(&parser, text + at, MIN(step, size - at), &out);
        }
        tool_parser_finish(&parser, &out);
        assert_holds(&out, content, strlen(content));
        buffer_clear(&out);
        for (size_t i = 0; i < json_array_size(parser.calls); i++) {
            json_t *call = json_array_get(parser.calls, i);
            buffer_printf(&out, "%s%s", json_string_value(json_object_get(call, "name")),
                          json_string_value(json_object_get(call, "arguments")));
        }
        assert_holds(&out, calls, strlen(calls));
        tool_parser_free(&parser);
        buffer_free(&out);
    }
}

static void calls_are_picked_out_of_content(void **state)
{
    assert_parsed(CALL("\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n"), "", "f{\"x\": 1}");
    assert_parsed("So:\n" CALL("{\"name\":\"f\"}") "\n" CALL("{\"name\":\"g\"}") "\n",
                  "So:", "f{}g{}");
    assert_parsed("a <" CALL("{\"name\":\"f\"}") " b\n", "a < b\n", "f{}");
    assert_parsed(CALL("{\"name\":\"f\"}") " <tool_", " <tool_", "f{}");
    assert_parsed(TOOL_CALL_OPEN "{\"name\":\"f\"}\n</tool_", "", "f{}");
}

static void arguments_keep_the_models_own_text(void **state)
{
#define ARGUMENTS "{\"x\":0.1, \"y\":123456789012345678901234,\"é\":\"\\\"</tool_call>\\\\\"}"
    assert_parsed(CALL(" { \"arguments\" : " ARGUMENTS " , \"name\":\"f\"}"), "", "f" ARGUMENTS);
    assert_parsed(CALL("{\"name\":\"arguments\",\"arguments\":{ }}"), "", "arguments{ }");
}

static void what_is_no_call_stays_content_to_the_byte(void **state)
{
    static const char *const cases[] = {
        " plain \n",
        "a <tool_cal b <<tool",
        " " CALL("") " ",
        CALL("[1]"),
        CALL("{\"name\": f}"),
        CALL("{\"name\": 1}"),
        CALL("{\"name\": \"\"}"),
        CALL("{\"name\": \"f\", \"arguments\": 3}"),
        CALL("{\"name\": \"f\", \"parameters\": {\"x\": 1}}"),
        CALL("{\"name\": \"f\"} and more"),
        "x\n" TOOL_CALL_OPEN "{\"name\": \"f\", \"argum",
        TOOL_CALL_CLOSE,
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_parsed(cases[i], cases[i], "");
    }
    assert_parsed(CALL("\n{\"name\": \"f}\n") CALL("{\"name\":\"g\"}"), CALL("\n{\"name\": \"f}\n"),
                  "g{}");
}

static void content_is_not_held_back_longer_than_it_must_be(void **state)
{
    struct tool_parser parser = {0};
    struct buffer out = {0};
    tool_parser_push(&parser, "a b <tool", strlen("a b <tool"), &out);
    assert_holds(&out, "a b", strlen("a b"));
    tool_parser_push(&parser, "s", 1, &out);
    assert_holds(&out, "a b <tools", strlen("a b <tools"));
    tool_parser_free(&parser);
    buffer_free(&out);
}

static void any_bytes_make_a_json_string(void **state)
{
    static const char bytes[] = "é\xff\0\xe2\x82";
    static const char expected[] = "\"é\ufffd\\u0000\ufffd\ufffd\"";
    struct buffer out = {0};
    write_json(json_pack("[o]", text_to_json(bytes, sizeof bytes - 1)), &out);
    buffer_drop_front(&out, 1);
    out.size--;
    assert_holds(&out, expected, strlen(expected));
    buffer_free(&out);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stops_are_found_and_held_back_as_a_plain_search_says),
        cmocka_unit_test(a_stop_that_comes_too_early_is_text_and_may_overlap_a_later_one),
        cmocka_unit_test(calls_are_picked_out_of_content),
        cmocka_unit_test(arguments_keep_the_models_own_text),
        cmocka_unit_test(what_is_no_call_stays_content_to_the_byte),
        cmocka_unit_test(content_is_not_held_back_longer_than_it_must_be),
        cmocka_unit_test(any_bytes_make_a_json_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
