#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/metrics.h"
#include "base/options.h"
#include "base/params.h"
#include "base/text.h"
#include "tests/support/harness.h"

static void sizes_are_read_as_people_write_them(void **state)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"4096", 4096},           {"8G", 8 * GIB},
                 {"8GiB", 8 * GIB},        {"8Gi", 8 * GIB},
                 {"8gb", 8000000000},      {"1.5t", 3 * TIB / 2},
                 {" 512 MiB ", 512 * MIB}, {".5k", 512},
                 {"0.1GB", 100000000},     {"7B", 7}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t bytes = 0;
        assert_ok(parse_size(cases[i].text, &bytes));
        assert_int_equal(bytes, cases[i].bytes);
    }
}

static void other_text_is_no_size(void **state)
{
    static const char *const cases[] = {"",      "G",     "-1G", "8X",  "8GiBs", "1,5G",
                                        "1.2.3", "8 G B", "1e9", "nan", "."};
    uint64_t bytes = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_error(parse_size(cases[i], &bytes), KVF_INVALID, "is not a size");
    }
    assert_error(parse_size("99999P", &bytes), KVF_INVALID, "too large");
}

struct values {
    uint64_t size_bytes;
    struct text_list places;
    bool loud;
};

static const struct flag flags[] = {
    {"disk-size", OPTION_SIZE, offsetof(struct values, size_bytes), "SIZE", ""},
    {"place", OPTION_LIST, offsetof(struct values, places), "DIR", ""},
    {"loud", OPTION_SWITCH, offsetof(struct values, loud), NULL, ""},
    {0},
};

static void flags_go_before_variables(void **state)
{
    setenv("KVFERRY_DISK_SIZE", "1K", 1);
    setenv("KVFERRY_PLACE", "a:b:c", 1);
    setenv("KVFERRY_LOUD", "yes", 1);
    struct values values = {0};
    assert_ok(
        options_parse(flags, FLAGS("--disk-size=2K", "--place", "x", "--place=y"), &values, NULL));
    assert_int_equal(values.size_bytes, 2048);
    assert_int_equal(values.places.count, 2);
    assert_true(values.loud);

    values = (struct values){0};
    assert_ok(options_parse(flags, FLAGS("--loud=off"), &values, NULL));
    assert_int_equal(values.size_bytes, 1024);
    assert_int_equal(values.places.count, 3);
    assert_string_equal(values.places.items[2], "c");
    assert_false(values.loud);
    free(values.places.storage);

    setenv("KVFERRY_DISK_SIZE", "much", 1);
    assert_error(options_parse(flags, NULL, &values, NULL), KVF_INVALID,
                 "KVFERRY_DISK_SIZE: 'much'");
    unsetenv("KVFERRY_DISK_SIZE");
    unsetenv("KVFERRY_PLACE");
    unsetenv("KVFERRY_LOUD");
}

static void a_wrong_flag_is_named(void **state)
{
    struct values values = {0};
    assert_error(options_parse(flags, FLAGS("--disk_size", "1G"), &values, NULL), KVF_INVALID,
                 "did you mean --disk-size");
    assert_error(options_parse(flags, FLAGS("--disk-size", "--loud"), &values, NULL), KVF_INVALID,
                 "needs a value");
    assert_error(options_parse(flags, FLAGS("--disk-size", "0"), &values, NULL), KVF_INVALID,
                 "above 0");
    assert_error(options_parse(flags, FLAGS("stray"), &values, NULL), KVF_INVALID, "'stray'");
}

static void only_a_list_may_be_repeated(void **state)
{
    struct values values = {0};
    assert_error(options_parse(flags, FLAGS("--disk-size=1G", "--disk-size", "2G"), &values, NULL),
                 KVF_INVALID, "--disk-size may be given only once");
    assert_error(options_parse(flags, FLAGS("--loud", "--loud=no"), &values, NULL), KVF_INVALID,
                 "--loud may be given only once");
}

static void structures_can_grow_both_ways(void **state)
{
    struct {
        size_t size;
        uint64_t first;
    } older[2] = {{sizeof *older, 1}, {sizeof *older, 2}};
    struct {
        size_t size;
        uint64_t first;
        uint64_t added;
    } newer = {sizeof newer, 3, 4};

    assert_error(PARAMS_READ(&older[0], &newer), KVF_UNSUPPORTED, "does not know");
    newer.added = 0;
    assert_ok(PARAMS_READ(&older[0], &newer));
    assert_int_equal(older[0].first, 3);

    older[0].size = sizeof *older;
    newer.added = 9;
    assert_ok(params_read(&newer, sizeof newer, older, 1, "older"));
    assert_int_equal(newer.first, 2);
    assert_int_equal(newer.added, 0);
    older[0].size = 0;
    assert_error(PARAMS_READ(&newer, older), KVF_INVALID, "sizeof");
}

static void keep_line(void *kept, kvf_log_level level, const char *line)
{
    *(struct path *)kept = path_format("%s", line);
}

static void text_stays_text_in_logs_and_metrics(void **state)
{
    struct path line = {""};
    kvf_log_set_handler(keep_line, &line);
    LOG_ERROR("tenant %s", "a\nkvferry error: \x1b[2J%s é");
    kvf_log_set_handler(NULL, NULL);
    assert_string_equal(line.text, "tenant a\\x0akvferry error: \\x1b[2J%s é");

    struct buffer out = {0};
    metrics_sample(&out, "up", "path", "a\"} 1\nb\\", 7);
    assert_string_equal(out.data, "kvferry_up{path=\"a\\\"} 1\\nb\\\\\"} 7\n");
    buffer_free(&out);
}

static void histogram_buckets_are_cumulative(void **state)
{
    struct histogram histogram = {0};
    histogram_add(&histogram, 10000);
    histogram_add(&histogram, 10001);
    histogram_add(&histogram, 60 * NS_PER_SECOND);
    struct buffer out = {0};
    metrics_histogram(&out, "t", "x", &histogram);
    assert_non_null(strstr(out.data, "le=\"0.000010\"} 1\n"));
    assert_non_null(strstr(out.data, "le=\"10.000000\"} 2\n"));
    assert_non_null(strstr(out.data, "le=\"+Inf\"} 3\n"));
    assert_non_null(strstr(out.data, "_sum{operation=\"x\"} 60.000020\n"));
    buffer_free(&out);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(sizes_are_read_as_people_write_them), TEST(other_text_is_no_size),
        TEST(flags_go_before_variables),           TEST(a_wrong_flag_is_named),
        TEST(structures_can_grow_both_ways),       TEST(text_stays_text_in_logs_and_metrics),
        TEST(histogram_buckets_are_cumulative),    TEST(only_a_list_may_be_repeated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
