#include "tests/support/drive_fixture.h"

struct model *model;
struct rank *rank;
struct text *text;

struct text *text_about(uint32_t topic)
{
    return make_text(model, (struct text){.length = LENGTH, .topic = topic});
}

int set_up_drive_test(void **state)
{
    set_up_world(state);
    world.client = open_client(0);
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = text_about(0);
    return 0;
}

// The injected faults need threads.
void start_faulty_store(void)
{
    start_store(
        FLAGS("--ram", "1M", "--disk", world.disks[0].text, "--disk-size", "16M", "--no-io-uring"));
}

void restart(void)
{
    stop_store();
    start_store_with_disk("1M", "16M");
}

kvf_status flush(void)
{
    return kvf_client_flush(world.client, PATIENCE_MS);
}

struct text *front_of_text(uint32_t chunk_count)
{
    return make_text(model, (struct text){.length = chunk_count * SMALL_CHUNK_TOKENS});
}

void store_text_after(uint32_t chunk_count)
{
    kvf_transfer_params params = transfer_of(rank, text);
    params.first_token = chunk_count * SMALL_CHUNK_TOKENS;
    rank_fill(rank, text);
    assert_ok(run_store(rank, params));
}

struct path drive_file(const char *name)
{
    return path_format("%s/%s", world.disks[0].text, name);
}
