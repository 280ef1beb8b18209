// The suite "layouts": loads of KV that another parallel size or block size has stored.
//
// All ranks of a side run at once, in this process.
#include <stdlib.h>

#include "base/clock.h"
#include "tools/bench/rig.h"

enum {
    HEADS = 8
};

struct layout {
    uint32_t rank_count;
    uint32_t block_tokens;
};

struct side {
    const struct rig *rig;
    struct layout layout;
    kvf_pages *ranks[HEADS];
    int32_t *blocks; // the stored table, and then the loaded one
    uint32_t table_length;
};

static kvf_status side_open(const struct rig *rig, struct layout layout, struct side *side)
{
    uint32_t pieces = RIG_BLOCK_TOKENS / layout.block_tokens;
    *side = (struct side){rig, layout, .table_length = rig->table_length * pieces};
    side->blocks = malloc(2 * sizeof *side->blocks * side->table_length);
    TRY(side->blocks ? KVF_OK : FAIL_NO_MEMORY());
    for (uint32_t i = 0; i < 2 * side->table_length; i++) {
        side->blocks[i] = (int32_t)(rig->stored_blocks[i / pieces] * pieces + i % pieces);
    }
    uint32_t heads = HEADS / layout.rank_count;
    for (uint32_t rank = 0; rank < layout.rank_count; rank++) {
        TRY(rig_register(rig, rank * heads, heads, layout.block_tokens, &side->ranks[rank]));
    }
    return KVF_OK;
}

static void side_close(struct side *side)
{
    for (size_t rank = 0; rank < HEADS; rank++) {
        kvf_pages_free(side->ranks[rank]);
    }
    free(side->blocks);
}

// Loads if it is given `rates`, and else stores.
static kvf_status transfer(const struct side *side, uint64_t prompt_number, struct samples *rates)
{
    const struct rig *rig = side->rig;
    kvf_block_table table = {side->blocks + (rates ? side->table_length : 0), side->table_length};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .tables = &table, .table_count = 1,
                 .end_token = rig->setup.token_count, .timeout_ms = RIG_TIMEOUT_MS);
    kvf_op *ops[HEADS] = {0};
    uint64_t start_ns = clock_now_ns();
    kvf_status status = rig_prompt(rig, prompt_number, params.end_token, &params.prompt);
    for (uint32_t rank = 0; rank < side->layout.rank_count && status == KVF_OK; rank++) {
        status = (rates ? kvf_load : kvf_store)(side->ranks[rank], &params, &ops[rank]);
    }
    for (uint32_t rank = 0; rank < side->layout.rank_count; rank++) {
        status = status == KVF_OK ? kvf_op_wait(ops[rank]) : status;
        kvf_op_free(ops[rank]);
    }
    if (rates) {
        samples_add(rates, gigabytes_per_second(rig->kv_bytes, seconds_since(start_ns)));
    }
    kvf_prompt_free(params.prompt);
    return status;
}

static kvf_status compare(const struct side *reader, const struct side *writer, uint64_t own_prompt)
{
    const struct rig *rig = reader->rig;
    struct samples same = {0};
    struct samples other = {0};
    TRY(transfer(reader, own_prompt, NULL));
    TRY(transfer(writer, own_prompt + 1, NULL));
    for (uint64_t run = 0; run < rig->bench->run_count; run++) {
        TRY(transfer(reader, own_prompt, &same));
        TRY(transfer(reader, own_prompt + 1, &other));
    }
    TRY(rig_verify(rig));
    struct path name = path_format("%s load, TP %u, block %u; stored at %u, %u",
                                   rig->setup.on_gpu ? "GPU" : "host", reader->layout.rank_count,
                                   reader->layout.block_tokens, writer->layout.rank_count,
                                   writer->layout.block_tokens);
    bench_report(rig->bench, (struct row){name.text, samples_median(&other), "GB/s", "stored alike",
                                          samples_median(&same), AT_LEAST, 0.95});
    return KVF_OK;
}

static kvf_status measure(struct rig *rig)
{
    static const struct layout pairs[][2] = {
        {{1, 16}, {8, 16}}, {{8, 16}, {1, 16}}, {{2, 16}, {4, 4}}, {{1, 4}, {1, 16}}};
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < COUNT_OF(pairs) && status == KVF_OK; i++) {
        struct side reader = {0};
        struct side writer = {0};
        status = side_open(rig, pairs[i][0], &reader);
        status = status == KVF_OK ? side_open(rig, pairs[i][1], &writer) : status;
        status = status == KVF_OK ? compare(&reader, &writer, 2 * i) : status;
        side_close(&reader);
        side_close(&writer);
    }
    return status;
}

kvf_status bench_layouts(struct bench *bench)
{
    return rig_run(bench, llama_setup(bench, HEADS, bench->gpu != NULL), measure);
}
