// The router's pure parts: the hashes of a request, and the choice of a replica.
#include <string.h>

#include "tests/support/harness.h"
#include "tools/route/chooser.h"
#include "tools/route/prefixes.h"

enum {
    REPLICAS = 4,
    SYSTEM_BLOCKS = 40,
    MAX_BLOCKS = 100
};

#define CHAT(fields, rest)                                                                         \
    "{" fields "\"messages\":[{\"role\":\"user\",\"content\":\"a\"}" rest "]}"

static struct buffer hashes_of(const char *body)
{
    struct buffer hashes = {0};
    json_t *request = json_loads(body, JSON_ALLOW_NUL, NULL);
    prefixes_read(request, &hashes);
    json_decref(request);
    return hashes;
}

static size_t count_common(const char *one, const char *other)
{
    struct buffer left = hashes_of(one);
    struct buffer right = hashes_of(other);
    size_t count = 0;
    for (size_t i = 0; i < MIN(left.size, right.size) / sizeof(uint64_t); i++) {
        count += ((uint64_t *)left.data)[i] == ((uint64_t *)right.data)[i];
    }
    buffer_free(&left);
    buffer_free(&right);
    return count;
}

static void hashes_follow_what_decides_the_kv_and_nothing_else(void **state)
{
    const char *plain = CHAT("", "");
    assert_int_equal(count_common(plain, CHAT("\"seed\":1,\"tools\":[],", ",{\"content\":\"b\"}")),
                     1);
    assert_int_equal(
        count_common(plain,
                     "{\"messages\":[{\"content\":[{\"text\":\"\\u0061\"}],\"role\":\"user\"}]}"),
        1);
    assert_int_equal(count_common(plain, CHAT("\"model\":\"m\",", "")), 0);
    assert_int_equal(count_common(plain, CHAT("\"cache_salt\":\"s\",", "")), 0);
    assert_int_equal(count_common(plain, CHAT("\"tools\":[1],", "")), 0);
    assert_int_equal(count_common(plain, "{\"messages\":[{\"role\":\"tool\",\"content\":\"a\"}]}"),
                     0);
    assert_int_equal(count_common(CHAT("\"tools\":[{\"a\":1,\"b\":2}],", ""),
                                  CHAT("\"tools\":[{\"b\":2,\"a\":1}],", "")),
                     2);
    assert_int_equal(count_common(CHAT("", ",{\"content\":[{\"image_url\":1}]}"),
                                  CHAT("", ",{\"content\":[{\"image_url\":2}]}")),
                     1);
    assert_int_equal(count_common("{\"prompt\":\"a\"}", "{\"prompt\":[\"a\",\"b\"]}"), 1);
    static const char *const unreadable[] = {"", "[1]",
                                             "{\"prompt\":", "{\"messages\":[1],\"prompt\":{}}"};
    for (size_t i = 0; i < COUNT_OF(unreadable); i++) {
        assert_int_equal(count_common(unreadable[i], unreadable[i]), 0);
    }
}

// Of ones, but for a two at `odd_at`.
static struct buffer make_prompt(bool has_ids, size_t length, size_t odd_at)
{
    struct buffer body = {0};
    buffer_printf(&body, "{\"prompt\":%s", has_ids ? "[" : "\"");
    for (size_t i = 0; i < length; i++) {
        buffer_append(&body, ",", has_ids && i > 0);
        buffer_append(&body, i == odd_at ? "2" : "1", 1);
    }
    buffer_printf(&body, "%s}", has_ids ? "]" : "\"");
    return body;
}

static void prompts_agree_up_to_the_block_in_which_they_differ(void **state)
{
    static const size_t cases[][4] = {
        // ids, length, where they differ, blocks in common
        {false, 1000, 383, 2},
        {false, 1000, 384, 3},
        {true, 200, 63, 1},
        {true, 200, 64, 2},
        {false, (MAX_PREFIXES + 2) * (size_t)PREFIX_BLOCK_BYTES, SIZE_MAX, MAX_PREFIXES},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buffer one = make_prompt(cases[i][0], cases[i][1], SIZE_MAX);
        struct buffer other = make_prompt(cases[i][0], cases[i][1], cases[i][2]);
        assert_int_equal(count_common(one.data, other.data), cases[i][3]);
        buffer_free(&one);
        buffer_free(&other);
    }
}

static struct chooser *chooser;
static struct standing replicas[REPLICAS];
static struct standing *candidates[REPLICAS];

static int set_up(void **state)
{
    for (uint32_t i = 0; i < REPLICAS; i++) {
        replicas[i] = (struct standing){.id = 100 + i};
        candidates[i] = &replicas[i];
    }
    return chooser_open(MIB, &chooser);
}

static int tear_down(void **state)
{
    chooser_close(chooser);
    return 0;
}

// A request of the blocks of a system prompt, and then some of its own conversation.
static struct pick ask(uint64_t system, uint64_t conversation, size_t own_blocks)
{
    uint64_t hashes[MAX_BLOCKS];
    for (size_t i = 0; i < SYSTEM_BLOCKS + own_blocks; i++) {
        uint64_t hash = (system << 40 | (i < SYSTEM_BLOCKS ? 0 : conversation) << 8 | i) + 1;
        for (int round = 0; round < 2; round++) {
            hash *= 0x9e3779b97f4a7c15;
            hash ^= hash >> 32;
        }
        hashes[i] = hash;
    }
    return chooser_pick(chooser, hashes, SYSTEM_BLOCKS + own_blocks, candidates, REPLICAS);
}

static void a_system_prompt_spreads_and_its_conversations_stay(void **state)
{
    size_t homes[40];
    size_t counts[REPLICAS] = {0};
    for (size_t i = 0; i < COUNT_OF(homes); i++) {
        homes[i] = ask(0, i, 1).index;
        counts[homes[i]]++;
    }
    for (size_t i = 0; i < REPLICAS; i++) {
        assert_in_range(counts[i], 6, 14);
    }
    for (size_t i = 0; i < COUNT_OF(homes); i++) {
        for (size_t turn = 2; turn < 30; turn++) {
            struct pick pick = ask(0, i, turn);
            assert_int_equal(pick.index, homes[i]);
            assert_int_equal(pick.prefix_count, SYSTEM_BLOCKS + turn - 1);
        }
    }
}

static void a_burst_with_one_system_prompt_is_shared_out(void **state)
{
    for (size_t i = 0; i < 16; i++) {
        replicas[ask(0, i, 1).index].open_count++;
    }
    for (size_t i = 0; i < REPLICAS; i++) {
        assert_in_range(replicas[i].open_count, 3, 5);
    }
}

static void many_documents_each_keep_one_replica(void **state)
{
    size_t homes[20];
    for (size_t i = 0; i < 30 * COUNT_OF(homes); i++) {
        size_t document = i % COUNT_OF(homes);
        size_t index = ask(document, i, 1).index;
        homes[document] = i == document ? index : homes[document];
        assert_int_equal(index, homes[document]);
    }
}

static void a_conversation_leaves_only_a_clearly_busier_replica_and_stays_away(void **state)
{
    size_t home = ask(0, 0, 1).index;
    replicas[home].open_count = 3;
    assert_int_equal(ask(0, 0, 2).index, home);
    for (size_t i = 0; i < REPLICAS; i++) {
        replicas[i].open_count = i == home ? 50 : 40;
    }
    assert_int_equal(ask(0, 0, 3).index, home);
    replicas[home].open_count = 64;
    size_t refuge = ask(0, 0, 3).index;
    assert_int_not_equal(refuge, home);
    replicas[home].open_count = 0;
    replicas[refuge].open_count = 1;
    assert_int_equal(ask(0, 0, 4).index, refuge);
}

static void a_full_table_forgets_what_was_used_longest_ago(void **state)
{
    ask(1, 0, 0);
    for (uint64_t i = 2; i < 5000; i++) {
        ask(i, 0, 0);
        assert_int_equal(ask(0, 0, 0).prefix_count, i == 2 ? 0 : SYSTEM_BLOCKS);
    }
    assert_int_equal(ask(1, 0, 0).prefix_count, 0);
}

#define CHOICE(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hashes_follow_what_decides_the_kv_and_nothing_else),
        cmocka_unit_test(prompts_agree_up_to_the_block_in_which_they_differ),
        CHOICE(a_system_prompt_spreads_and_its_conversations_stay),
        CHOICE(a_burst_with_one_system_prompt_is_shared_out),
        CHOICE(many_documents_each_keep_one_replica),
        CHOICE(a_conversation_leaves_only_a_clearly_busier_replica_and_stays_away),
        CHOICE(a_full_table_forgets_what_was_used_longest_ago),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
