// The extent allocator, against the plainest model of it.
#include "kvstore/core/extents.h"
#include "tests/support/oracle.h"

enum {
    PAGES = 1000,
    SLAB_PAGES = 300,
    ROUNDS = 30000,
};

// The start of the lowest hole that fits and begins at or after `from`, or -1.
static int lowest_fit(const bool *used, uint32_t count, uint32_t from)
{
    for (uint32_t start = 0; start < PAGES;) {
        uint32_t end = start;
        while (end < PAGES && !used[end] && (end == start || end % SLAB_PAGES != 0)) {
            end++;
        }
        if (start >= from && end - start >= count) {
            return (int)start;
        }
        start = MAX(end, start + 1);
    }
    return -1;
}

static void mark(bool *used, uint32_t first, uint32_t count, bool value)
{
    for (uint32_t page = first; page < first + count; page++) {
        used[page] = value;
    }
}

static void extents_are_the_lowest_that_fit_within_a_slab(void **state)
{
    struct extents extents;
    bool used[PAGES] = {false};
    uint32_t lengths[PAGES] = {0}; // of the run that starts there
    uint64_t free_pages = PAGES;
    uint32_t refusals = 0;
    assert_ok(extents_open(&extents, PAGES, SLAB_PAGES));
    extents_give(&extents, 0, PAGES);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint32_t count = 1 + (uint32_t)(mix_bits(round) % (round % 16 == 0 ? 90 : 6));
        uint32_t from = round % 3 == 0 ? (uint32_t)(mix_bits(~round) % PAGES) : 0;
        int expected = lowest_fit(used, count, from);
        expected = expected >= 0 ? expected : lowest_fit(used, count, 0);
        uint32_t first = 0;
        assert_int_equal(extents_take(&extents, count, from, &first), expected >= 0);
        refusals += expected < 0;
        if (expected >= 0) {
            assert_int_equal(first, expected);
            mark(used, first, count, true);
            lengths[first] = count;
            free_pages -= count;
        }
        for (uint64_t try = 0; try < 6; try++) {
            first = (uint32_t)(mix_bits(round << 8 | try) % PAGES);
            extents_give(&extents, first, lengths[first]);
            mark(used, first, lengths[first], false);
            free_pages += lengths[first];
            lengths[first] = 0;
        }
        assert_int_equal(extents.free_pages, free_pages);
    }
    assert_in_range(refusals, 1, ROUNDS / 2);
    extents_close(&extents);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(extents_are_the_lowest_that_fit_within_a_slab),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
