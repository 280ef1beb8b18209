// A large pool serves before it is faulted in. The build wraps that step so that it can be held.
#include <poll.h>

#include "base/machine.h"
#include "tests/support/oracle.h"
#include "tests/support/wrap.h"

WRAP(populate_memory);

static atomic_bool holds_populating;

void fake_populate_memory(void *memory, size_t size_bytes)
{
    while (holds_populating) {
        poll(NULL, 0, 1);
    }
    real_populate_memory(memory, size_bytes);
}

static void let_populating_run(void *unused)
{
    holds_populating = false;
}

// The store is embedded, so that its own populating is held too.
static void serving_starts_before_pinning_ends(void **state)
{
    holds_populating = true;
    world.client = open_embedded(FLAGS("--ram", "64M"));
    defer(let_populating_run, NULL);
    struct model *model = make_small_model();
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = 1000});
    struct text *text = make_text(model, (struct text){.length = 1000});
    store_text(rank, text);
    assert_ok(load_text(rank, text));
    assert_error(kvf_client_wait_ready(world.client, 1), KVF_TIMEOUT, "still being pinned");

    holds_populating = false;
    assert_ok(kvf_client_wait_ready(world.client, PATIENCE_MS));
    assert_ok(load_text(rank, text));
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(serving_starts_before_pinning_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
