// The policy's lists and the history of keys, against plain models.
#include "kvstore/eviction/policy.h"
#include "tests/support/oracle.h"

enum {
    CHUNKS = 200,
    PARTIES = 3,
    ROUNDS = 20000,
};

static struct reuse reuse;

// The order within a rank is exact among the leaves that have been nothing else since their use.
static void the_victim_has_the_lowest_rank_of_its_parties(void **state)
{
    struct policy policy;
    struct candidacy model[CHUNKS + 1];
    bool is_in_order[CHUNKS + 1] = {0};
    for (uint32_t id = 0; id <= CHUNKS; id++) {
        model[id] = (struct candidacy){.rank = RANK_ABSENT, .party = id % PARTIES};
    }
    assert_ok(reuse_open(&reuse, false));
    assert_ok(policy_open(&policy, &reuse, CHUNKS + 1, PARTIES));
    for (uint64_t round = 1; round < ROUNDS; round++) {
        uint32_t id = 1 + (uint32_t)(mix_bits(round) % CHUNKS);
        bool is_used = model[id].rank == RANK_ABSENT || round % 2 == 0;
        model[id].usage =
            is_used ? reuse_note(&reuse, id, model[0].usage, 0).usage : model[id].usage;
        model[id].rank = (enum eviction_rank)(mix_bits(~round) % (RANK_ABSENT + 1));
        is_in_order[id] = model[id].rank == RANK_LEAF && is_used;
        policy_update(&policy, id, model[id]);

        uint64_t parties = mix_bits(round * 3) % (1 << PARTIES);
        enum eviction_rank from = (enum eviction_rank)(mix_bits(round * 5) % (RANK_LEAF + 1));
        uint32_t victim = policy_victim(&policy, parties, from);
        assert_true(victim == 0 || (parties >> model[victim].party & 1));
        enum eviction_rank lowest = RANK_KEPT;
        uint32_t count = 0;
        for (uint32_t other = 1; other <= CHUNKS; other++) {
            count += model[other].rank != RANK_ABSENT;
            if ((parties >> model[other].party & 1) && model[other].rank >= from) {
                lowest = MIN(lowest, model[other].rank);
            }
            assert_false(is_in_order[victim] && is_in_order[other] &&
                         model[other].party == model[victim].party &&
                         model[other].usage.time < model[victim].usage.time);
        }
        assert_int_equal(victim != 0 ? model[victim].rank : RANK_KEPT, lowest);
        assert_int_equal(policy.count, count);
    }
    policy_close(&policy);
    reuse_close(&reuse);
}

static uint32_t count_remembered(uint64_t first_key, uint32_t count, uint64_t chunk_count)
{
    uint32_t remembered = 0;
    for (uint64_t key = first_key; key < first_key + count; key++) {
        remembered += kind_is_reused(
            reuse_note(&reuse, mix_bits(key), (struct usage){0}, chunk_count).usage.kind);
    }
    return remembered;
}

static void the_history_keeps_its_keys_as_it_grows_and_forgets_the_oldest(void **state)
{
    assert_ok(reuse_open(&reuse, true));
    uint32_t first_count = reuse.history.set_count;
    assert_int_equal(count_remembered(0, 5000, 0), 0);
    assert_int_equal(count_remembered(0, 5000, 80000), 5000);
    assert_int_equal(reuse.history.set_count, 2 * first_count);
    count_remembered(5000, 700000, 80000);
    assert_int_equal(reuse.history.set_count, 2 * first_count);
    assert_int_equal(count_remembered(700000, 5000, 80000), 5000);
    assert_in_range(count_remembered(0, 5000, 80000), 0, 50);
    reuse_close(&reuse);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_victim_has_the_lowest_rank_of_its_parties),
        cmocka_unit_test(the_history_keeps_its_keys_as_it_grows_and_forgets_the_oldest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
