// Operations that end while a copy is running. The build wraps the kernel so that it can be held.
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "kernels/kv/cpu.h"
#include "tests/support/oracle.h"
#include "tests/support/wrap.h"

WRAP(kv_cpu_kernel);

enum {
    LENGTH = 2000
};

static atomic_bool holds_copies;
static atomic_int held_count;
static struct rank *rank;
static struct text *text;

const struct kv_cpu_kernel *fake_kv_cpu_kernel(size_t index)
{
    held_count++;
    while (holds_copies) {
        poll(NULL, 0, 1);
    }
    held_count--;
    return real_kv_cpu_kernel(index);
}

static void let_copies_run(void *unused)
{
    holds_copies = false;
}

static int start(void **state)
{
    set_up_world(state);
    start_store_with_disk("8M", "16M");
    struct model *model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = make_text(model, (struct text){.length = LENGTH});
    defer(let_copies_run, NULL);
    return 0;
}

static kvf_op *submit_and_hold(kvf_status (*submit)(kvf_pages *, const kvf_transfer_params *,
                                                    kvf_op **))
{
    kvf_op *op = NULL;
    kvf_transfer_params params = transfer_of(rank, text);
    holds_copies = true;
    assert_ok(submit(rank->pages, &params, &op));
    EVENTUALLY(held_count > 0)
        ;
    return op;
}

static void a_cancelled_load_is_released_only_when_it_can_write_no_more(void **state)
{
    store_text(rank, text);
    kvf_op *op = submit_and_hold(kvf_load);
    kvf_op_cancel(op);
    assert_status(kvf_op_wait(op), KVF_CANCELLED);
    assert_false(kvf_op_released(op));
    assert_true(stat_of("transfers", NULL) > 0);

    holds_copies = false;
    EVENTUALLY(kvf_op_released(op))
        ;
    rank_poison(rank); // the engine reuses the pages
    assert_nothing_is_pinned();
    assert_true(rank_holds(rank, text, 0));
    assert_status(kvf_op_poll(op), KVF_CANCELLED);
    assert_int_equal(kvf_op_done_token(op), 0);
    kvf_op_free(op);
}

static void a_cancelled_store_publishes_nothing_that_it_read_afterwards(void **state)
{
    rank_fill(rank, text);
    kvf_op *op = submit_and_hold(kvf_store);
    kvf_op_cancel(op);
    rank_poison(rank); // too early, and even so
    holds_copies = false;
    kvf_op_free(op);
    assert_nothing_is_pinned();
    assert_int_equal(stat_of("used_bytes", "ram"), 0);
    store_text(rank, text);
    assert_ok(load_text(rank, text));
}

static void a_store_that_restarts_under_a_copy_is_rejoined_after_it(void **state)
{
    store_text(rank, text);
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    kvf_op *op = submit_and_hold(kvf_load);
    signal_store(SIGKILL);
    assert_status(kvf_op_wait(op), KVF_UNAVAILABLE);
    assert_false(kvf_op_released(op));
    assert_int_equal(count_mappings(getpid(), "kvferry-pool"), 1);

    holds_copies = false;
    kvf_op_free(op);
    EVENTUALLY(count_mappings(getpid(), "kvferry-pool") == 0)
        ;
    start_store_with_disk("8M", "16M");
    assert_ok(load_text(rank, text));
    assert_int_equal(count_mappings(getpid(), "kvferry-pool"), 1); // RAM does not double
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST_AFTER(start, a_cancelled_load_is_released_only_when_it_can_write_no_more),
        TEST_AFTER(start, a_cancelled_store_publishes_nothing_that_it_read_afterwards),
        TEST_AFTER(start, a_store_that_restarts_under_a_copy_is_rejoined_after_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
