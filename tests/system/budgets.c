// Ranks that each offer to host the store get one between them, with one budget for each tier.
#include <dirent.h>
#include <sys/stat.h>

#include "tests/support/oracle.h"

#define RAM_BYTES (1 * MIB)
#define DISK_BYTES (8 * MIB)

enum {
    RANKS = 8,
    ROUNDS = 6,
    LENGTH = 12 * SMALL_CHUNK_TOKENS, // a round is over twice the RAM, and all are 13.5 MiB
    STAT_BLOCK_BYTES = 512,
};

// What the file system has given to the drive's files, whatever the store says of them.
static uint64_t allocated_bytes(void)
{
    DIR *folder = opendir(world.disks[0].text);
    ASSERT(folder != NULL);
    uint64_t total = 0;
    struct stat file;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (fstatat(dirfd(folder), entry->d_name, &file, 0) == 0 && S_ISREG(file.st_mode)) {
            total += (uint64_t)file.st_blocks * STAT_BLOCK_BYTES;
        }
    }
    closedir(folder);
    return total;
}

static bool has_ended_within_the_budgets(kvf_op *op)
{
    assert_in_range(stat_of("used_bytes", "ram"), 0, RAM_BYTES);
    assert_in_range(allocated_bytes(), 1, DISK_BYTES);
    return kvf_op_poll(op) != KVF_PENDING;
}

static void store_from_all(struct rank *const *ranks, uint32_t round)
{
    kvf_op *ops[RANKS];
    for (uint32_t i = 0; i < RANKS; i++) {
        struct text *text =
            make_text(ranks[i]->model, (struct text){.length = LENGTH, .topic = round * RANKS + i});
        kvf_transfer_params params = transfer_of(ranks[i], text);
        params.flags = KVF_TRANSFER_WAIT_FOR_ROOM;
        rank_fill(ranks[i], text);
        assert_ok(kvf_store(ranks[i]->pages, &params, &ops[i]));
    }
    for (size_t i = 0; i < RANKS; i++) {
        EVENTUALLY(has_ended_within_the_budgets(ops[i]))
            ;
        assert_ok(kvf_op_wait(ops[i]));
        kvf_op_free(ops[i]);
    }
}

static void eight_embedding_ranks_never_exceed_one_budget(void **state)
{
    struct model *model = make_small_model();
    struct rank *ranks[RANKS];
    for (size_t i = 0; i < RANKS; i++) {
        world.client =
            open_embedded(FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "8M"));
        assert_ok(kvf_client_wait_ready(world.client, PATIENCE_MS));
        ranks[i] = make_rank(model, (struct layout){.max_tokens = LENGTH, .client = world.client});
    }
    assert_int_equal(stat_of("clients", NULL), RANKS);

    for (uint32_t round = 0; round < ROUNDS; round++) {
        store_from_all(ranks, round);
    }
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    assert_in_range(allocated_bytes(), 1, DISK_BYTES);
    assert_true(stat_of("evictions", "ram") > 0 && stat_of("evictions", "disk") > 0);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(eight_embedding_ranks_never_exceed_one_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
