// KV that shrinks, through every tier and between any two kinds of pages.
#include "kernels/kv/shard.h"
#include "kvstore/disk/check.h"
#include "tests/support/nodes.h"
#include "tests/support/raw_client.h"

enum {
    CHUNK = 256,
    LENGTH = 3 * CHUNK + 77,
    LAYERS = 4,
    HEADS = 2,
    RAW_BYTES = LENGTH * LAYERS * HEADS * 256,
};

static struct model *model_of(const char *dtype, bool shrinks)
{
    return make_model((struct model){.chunk_tokens = CHUNK,
                                     .layer_count = LAYERS,
                                     .layers = {{.head_count = HEADS, .part_bytes = {128, 128}}},
                                     .dtype = dtype,
                                     .shrinks = shrinks,
                                     .weights = shrinks});
}

// The share of its raw size that a text takes in RAM, in percent.
static uint64_t store_and_weigh(const struct model *model, bool on_host)
{
    static uint32_t topic;
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = LENGTH, .on_host = on_host});
    struct text *text = make_text(model, (struct text){.length = LENGTH, .topic = topic++});
    uint64_t before = stat_of("used_bytes", "ram");
    store_text(rank, text);
    assert_int_equal(restore_text(rank, text), LENGTH);
    return (stat_of("used_bytes", "ram") - before) * 100 / RAW_BYTES;
}

static void only_bfloat16_that_shrinks_is_coded(void **state)
{
    start_store(FLAGS("--ram", "16M", "--compression", "on"));
    assert_in_range(store_and_weigh(model_of("bfloat16", true), false), 70, 80);
    uint64_t raw_percent = store_and_weigh(model_of("float16", true), false);
    assert_in_range(raw_percent, 100, 102);
    assert_int_equal(store_and_weigh(model_of("bfloat16", false), false), raw_percent);
}

static void by_default_host_pages_are_coded_only_for_a_disk_or_peers(void **state)
{
    struct model *model = model_of("bfloat16", true);
    start_store(FLAGS("--ram", "16M"));
    assert_true(store_and_weigh(model, true) >= 100);
    assert_int_equal(store_and_weigh(model, false) < 100, gpu != NULL);
    stop_store();
    start_store_with_disk("16M", "16M");
    assert_true(store_and_weigh(model, true) < 100);
    stop_store();
    start_store(FLAGS("--ram", "16M", "--disk", world.disks[1].text, "--disk-size", "16M",
                      "--compression", "off"));
    assert_true(store_and_weigh(model, false) >= 100);
}

static void any_layout_and_memory_reads_what_another_coded(void **state)
{
    start_store(FLAGS("--ram", "64M", "--compression", "on"));
    struct model *model = make_model((struct model){
        .chunk_tokens = 64,
        .layer_count = 5,
        .layers = {{.head_count = 4, .part_bytes = {160, 160}},
                   {.head_count = 4, .part_bytes = {100, 100}}, // which the code does not take
                   {.head_count = 1, .part_bytes = {1024, 128}},
                   {KVF_ATTENTION_SLIDING, 1000, 2, {64, 64}},
                   {KVF_ATTENTION_STATE, 0, 2, {2048}}},
        .opaque_layout = "test",
        .shrinks = true});
    const struct layout layouts[] = {
        {.max_tokens = 201},
        {.max_tokens = 201, .on_host = true, .axes = "BLHPN", .block_tokens = 16},
        {.max_tokens = 201, .misalignment_bytes = 2, .rank_count = 2},
    };
    for (uint32_t i = 0; i < COUNT_OF(layouts) * COUNT_OF(layouts); i++) {
        struct text *text = make_text(model, (struct text){.length = 201, .topic = i});
        struct layout writer = layouts[i / COUNT_OF(layouts)];
        struct layout reader = layouts[i % COUNT_OF(layouts)];
        for (; writer.rank < MAX(writer.rank_count, 1); writer.rank++) {
            store_text(make_rank(model, writer), text);
        }
        for (; reader.rank < MAX(reader.rank_count, 1); reader.rank++) {
            assert_ok(load_text(make_rank(model, reader), text));
        }
    }
}

static void ignore_progress(void *context, const struct check_report *report)
{
}

static void chunks_stay_coded_on_disk_and_on_the_wire(void **state)
{
    enter_node(0);
    const char *const *with_disk = FLAGS("--disk", nodes[0].disk.text, "--disk-size", "32MiB");
    start_node(0, with_disk);
    struct model *model = model_of("bfloat16", true);
    struct text *text = make_text(model, (struct text){.length = LENGTH});
    struct layout layout = {.max_tokens = LENGTH};
    store_text(rank_on(0, model, layout), text);
    uint64_t coded_bytes = stat_of("used_bytes", "ram");
    assert_true(coded_bytes < RAW_BYTES * 4 / 5);
    assert_in_range(coded_bytes + stat_of("compression_saved_bytes", NULL), RAW_BYTES,
                    RAW_BYTES * 105 / 100);
    stop_store();

    struct check_report report;
    assert_ok(check_directory(nodes[0].disk.text,
                              &(struct check_options){.progress = ignore_progress}, &report));
    assert_int_equal(report.checked_bytes, coded_bytes);
    assert_int_equal(report.damaged_records, 0);

    start_node(0, with_disk);
    start_node(1, FLAGS("--compression", "off"));
    await_match(1, text, LENGTH);
    assert_int_equal(restore_text(rank_on(1, model, layout), text), LENGTH);
    assert_int_equal(stat_of("peer_read_bytes", NULL), coded_bytes);
}

// In the first cell's directory entry, its tops, its ends, its segments and its exceptions.
static void damage_anywhere_in_a_coded_shard_is_a_miss(void **state)
{
    start_store(FLAGS("--ram", "16M", "--compression", "on"));
    struct model *model =
        make_model((struct model){.layer_count = 4,
                                  .layers = {{.head_count = 1, .part_bytes = {256, 256}}},
                                  .shrinks = true});
    struct rank *rank = make_rank(model, (struct layout){.max_tokens = SMALL_CHUNK_TOKENS});
    struct text *text = make_text(model, (struct text){.length = SMALL_CHUNK_TOKENS});
    struct raw_client *vandal = raw_greet();
    const uint64_t places[] = {48, 57, 62, 63, 64, 68, 256, 512, 513, 576, 1100, 6208, 6209};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        store_text(rank, text);
        uint64_t offset = 0;
        assert_ok(raw_fetch(vandal, i + 1, text, &offset));
        raw_send(vandal, MESSAGE_RELEASE, i + 1, NULL, 0);
        assert_int_equal(((struct shard_cell *)(vandal->pool + offset + 48))->codec,
                         CODEC_EXPONENTS);
        vandal->pool[offset + places[i]] ^= 0x21;
        assert_status(load_text(rank, text), KVF_CORRUPT);
        assert_int_equal(held_tokens(text), 0);
    }
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(only_bfloat16_that_shrinks_is_coded),
        TEST(by_default_host_pages_are_coded_only_for_a_disk_or_peers),
        TEST(any_layout_and_memory_reads_what_another_coded),
        NODES_TEST(chunks_stay_coded_on_disk_and_on_the_wire),
        TEST(damage_anywhere_in_a_coded_shard_is_a_miss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
