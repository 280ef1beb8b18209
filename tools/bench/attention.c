// The suite "attention": the engine's CUDA kernels on shuffled pages, beside their rooflines.
#include "base/clock.h"
#include "base/status.h"
#include "kernels/model/noise.h"
#include "kernels/model/ops.h"
#include "tools/bench/bench.h"

enum {
    BLOCK_TOKENS = 16,
    WRITTEN_ROWS = 8192, // at a time; a trial has no more rows than this
    TURN_KEYS = 16384,
    LAYER_COUNT = 4, // visited in turn, so that the GPU's cache holds none of a layer's pages
    GEMM_SIDE = 8192,
};

#define SAMPLE_SECONDS 0.02
#define GEMM_SECONDS 0.05
#define EPSILON 1e-6F

static const struct trial {
    const char *name;
    uint32_t head_count;
    uint32_t kv_head_count; // 0 for a latent
    uint32_t head_dim;
    uint32_t sequence_count;
    uint32_t row_count; // of each sequence
    uint32_t token_count;
    double least_share; // of the roofline; 0 if there is no target
} trials[] = {
    {"GQA 32/8 x 128, decode 64 x 4K", 32, 8, 128, 64, 1, 4096, 0},
    {"GQA 32/8 x 64, decode 64 x 4K", 32, 8, 64, 64, 1, 4096, 0},
    {"GQA 16/8 x 256, decode 64 x 4K", 16, 8, 256, 64, 1, 4096, 0},
    {"GQA 32/8 x 128, decode 1 x 64K", 32, 8, 128, 1, 1, 65536, 0},
    {"GQA 32/8 x 128, prefill 8K", 32, 8, 128, 1, 8192, 8192, 0},
    {"GQA 16/8 x 256, prefill 8K", 16, 8, 256, 1, 8192, 8192, 0},
    {"GQA 32/8 x 128, prefill 4K of 64K", 32, 8, 128, 1, 4096, 65536, 0},
    {"MLA 16 heads, decode 64 x 4K", 16, 0, MAX_KEY_DIM, 64, 1, 4096, 0.5},
    {"MLA 128 heads, decode 64 x 4K", 128, 0, MAX_KEY_DIM, 64, 1, 4096, 0.5},
    {"MLA 16 heads, prefill 8K", 16, 0, MAX_KEY_DIM, 1, 8192, 8192, 0},
};

// Its memory is the device's, and is freed with it.
struct scene {
    struct bench *bench;
    const struct model_ops *ops;
    const struct trial *trial;
    struct attention_shape shape;
    struct device *device;
    struct batch batch;
    int32_t *host_blocks;
    uint32_t block_count;
    uint64_t layer_bytes;
    uint64_t qkv_bytes;
    uint8_t *pages;
    void *qkv;
    void *out;
    float *carry;
    uint8_t *copied; // 2 GiB
};

struct figures {
    struct samples calls; // seconds
    struct samples turns; // likewise
    struct samples copies;
    struct samples gemms;
};

#define TRY_MODEL(scene, call) TRY(explain(call, (scene)->ops->last_error))
#define TRY_TOOL(scene, call) TRY(explain(call, (scene)->bench->gpu->last_error))

static kvf_status explain(kvf_status status, const char *(*last_error)(void))
{
    return status == KVF_OK ? KVF_OK : FAIL(status, "CUDA: %s", last_error());
}

static kvf_status finish(const struct scene *scene)
{
    scene->ops->mark(scene->device, 0);
    TRY_MODEL(scene, scene->ops->wait(scene->device, 0));
    return KVF_OK;
}

static kvf_status allocate(const struct scene *scene, uint64_t size_bytes, void *pointer)
{
    TRY_MODEL(scene, scene->ops->allocate(scene->device, size_bytes, pointer));
    return KVF_OK;
}

static kvf_status allocate_twins(const struct scene *scene, uint64_t size_bytes, void *pointer,
                                 void *host_pointer)
{
    TRY_MODEL(scene, scene->ops->allocate_host(scene->device, size_bytes, host_pointer));
    return allocate(scene, size_bytes, pointer);
}

// ---- Pages and a batch ----

static kvf_status make_batch(struct scene *scene)
{
    const struct trial *trial = scene->trial;
    uint64_t table_bytes = scene->block_count * sizeof *scene->host_blocks;
    int32_t *blocks = NULL;
    TRY(allocate_twins(scene, table_bytes, &blocks, &scene->host_blocks));
    for (uint32_t i = 0; i < scene->block_count; i++) {
        uint64_t other = noise_bits(0, i) % (i + 1);
        scene->host_blocks[i] = scene->host_blocks[other];
        scene->host_blocks[other] = (int32_t)i;
    }
    scene->ops->upload(scene->device, blocks, scene->host_blocks, table_bytes);

    struct batch_sequence *sequences = NULL;
    struct batch_sequence *host = NULL;
    TRY(allocate_twins(scene, trial->sequence_count * sizeof *host, &sequences, &host));
    for (uint32_t i = 0; i < trial->sequence_count; i++) {
        host[i] =
            (struct batch_sequence){i * trial->row_count, trial->row_count, trial->token_count,
                                    (int32_t)(i * trial->token_count / BLOCK_TOKENS)};
    }
    scene->ops->upload(scene->device, sequences, host, trial->sequence_count * sizeof *host);
    scene->batch = (struct batch){.sequences = sequences,
                                  .blocks = blocks,
                                  .row_count = trial->sequence_count * trial->row_count,
                                  .sequence_count = trial->sequence_count,
                                  .single_count = trial->row_count == 1 ? trial->sequence_count : 0,
                                  .most_rows = trial->row_count};
    return KVF_OK;
}

// Random rows go through the kernels that write pages, and every layer gets a copy.
static kvf_status write_pages(const struct scene *scene)
{
    const struct model_ops *ops = scene->ops;
    const struct weight *norm = NULL;
    struct weight_part ones = {.row_count = MAX_LATENT_DIM, .column_count = 1, .mean = 1};
    TRY_MODEL(scene, ops->weight_create(scene->device, &ones, 1, &norm));
    float *angles = NULL;
    uint64_t angle_bytes = WRITTEN_ROWS * MAX_HEAD_DIM * sizeof *angles;
    TRY(allocate(scene, angle_bytes, &angles));
    TRY_TOOL(scene, scene->bench->gpu->fill(angles, angle_bytes, 0));
    struct batch_row *rows = NULL;
    struct batch_row *host = NULL;
    TRY(allocate_twins(scene, WRITTEN_ROWS * sizeof *host, &rows, &host));
    struct batch batch = {.rows = rows, .row_count = WRITTEN_ROWS};
    for (uint32_t first = 0; first < scene->block_count * BLOCK_TOKENS; first += WRITTEN_ROWS) {
        for (uint32_t i = 0; i < WRITTEN_ROWS; i++) {
            host[i] = (struct batch_row){.slot = (int32_t)(first + i)};
        }
        TRY_TOOL(scene, scene->bench->gpu->fill(scene->qkv, scene->qkv_bytes, first + 1));
        ops->upload(scene->device, rows, host, WRITTEN_ROWS * sizeof *host);
        if (scene->shape.latent_dim) {
            struct latent_rows projected = {scene->qkv, scene->qkv, scene->out, 0};
            ops->latent_write(scene->device, &batch, &scene->shape, angles, norm, EPSILON,
                              projected, scene->pages);
        } else {
            ops->rope_write(scene->device, &batch, &scene->shape, angles, NULL, NULL, EPSILON,
                            scene->qkv, scene->pages);
        }
        TRY(finish(scene));
    }
    for (uint32_t layer = 1; layer < LAYER_COUNT; layer++) {
        TRY_TOOL(scene, scene->bench->gpu->copy(scene->pages + layer * scene->layer_bytes,
                                                scene->pages, scene->layer_bytes));
    }
    return KVF_OK;
}

static bool has_turns(const struct scene *scene)
{
    return scene->trial->token_count > TURN_KEYS && !scene->shape.is_fp8;
}

static kvf_status set_scene(struct scene *scene)
{
    const struct attention_shape *shape = &scene->shape;
    scene->block_count = scene->trial->sequence_count * scene->trial->token_count / BLOCK_TOKENS;
    scene->layer_bytes =
        (uint64_t)scene->block_count * shape->kv_head_count * tile_bytes(shape, DTYPE_BFLOAT16);
    scene->qkv_bytes = WRITTEN_ROWS * dtype_bytes(DTYPE_BFLOAT16) * shape->head_dim *
                       (shape->head_count + 2 * shape->kv_head_count);
    TRY(allocate(scene, LAYER_COUNT * scene->layer_bytes, &scene->pages));
    TRY(allocate(scene, scene->qkv_bytes, &scene->qkv));
    TRY(allocate(scene, scene->qkv_bytes, &scene->out));
    uint64_t head_bytes = (value_dim(shape) + CARRY_EXTRA_FLOATS) * sizeof(float);
    TRY(allocate(scene, head_bytes * shape->head_count * scene->trial->row_count, &scene->carry));
    TRY(allocate(scene, 2 * GIB, &scene->copied));
    TRY_TOOL(scene, scene->bench->gpu->fill(scene->copied, GIB, 0));
    TRY(make_batch(scene));
    return write_pages(scene);
}

// ---- Measuring ----

static void attend_in_turns(const struct scene *scene, const void *pages)
{
    const struct trial *trial = scene->trial;
    struct turn turn = {.row_count = trial->row_count,
                        .first_position = trial->token_count - trial->row_count,
                        .carry = scene->carry};
    for (; turn.first_key < trial->token_count; turn.first_key += TURN_KEYS) {
        turn.end_key = turn.first_key + TURN_KEYS;
        turn.blocks = scene->batch.blocks + turn.first_key / BLOCK_TOKENS;
        scene->ops->attend_turn(scene->device, &turn, &scene->shape, scene->qkv, pages, scene->out);
    }
}

// The first pass over the layers warms up, and tells how many make a sample.
static kvf_status sample_calls(const struct scene *scene, bool in_turns, struct samples *seconds)
{
    uint32_t call_count = LAYER_COUNT;
    for (int pass = 0; pass < 2; pass++) {
        uint64_t start_ns = clock_now_ns();
        for (uint32_t call = 0; call < call_count; call++) {
            const void *pages = scene->pages + call % LAYER_COUNT * scene->layer_bytes;
            if (in_turns) {
                attend_in_turns(scene, pages);
            } else {
                scene->ops->attend(scene->device, &scene->batch, &scene->shape, scene->qkv, pages,
                                   scene->out);
            }
        }
        TRY(finish(scene));
        double taken = seconds_since(start_ns);
        if (pass == 1) {
            samples_add(seconds, taken / call_count);
        }
        call_count *= 1 + (uint32_t)(SAMPLE_SECONDS / taken);
    }
    return KVF_OK;
}

// A copy counts the bytes that it reads and those that it writes. GEMMs come apart from the rest,
// whose clocks they would slow down.
static kvf_status take_samples(const struct scene *scene, struct figures *figures)
{
    const struct gpu_tools *tools = scene->bench->gpu;
    for (uint64_t run = 0; run < scene->bench->run_count; run++) {
        TRY(sample_calls(scene, false, &figures->calls));
        TRY(has_turns(scene) ? sample_calls(scene, true, &figures->turns) : KVF_OK);
        uint64_t start_ns = clock_now_ns();
        TRY_TOOL(scene, tools->copy(scene->copied + GIB, scene->copied, GIB));
        samples_add(&figures->copies, gigabytes_per_second(2 * GIB, seconds_since(start_ns)));
    }
    for (uint64_t run = 0; run < scene->bench->run_count; run++) {
        double rate = 0;
        struct gemm_shape cube = {GEMM_SIDE, GEMM_SIDE, GEMM_SIDE};
        TRY_TOOL(scene, tools->multiply(cube, GEMM_SECONDS, &rate));
        samples_add(&figures->gemms, rate);
    }
    return KVF_OK;
}

// Of the two rates it gives the one that is nearer its ceiling, so the ratio is to the roofline.
static void report_rate(const struct scene *scene, struct figures *figures, double seconds)
{
    const struct trial *trial = scene->trial;
    const struct attention_shape *shape = &scene->shape;
    double queries = (double)scene->batch.row_count * shape->head_count;
    double columns = shape->head_dim + value_dim(shape);
    double bytes =
        (double)scene->layer_bytes + queries * columns * (double)dtype_bytes(DTYPE_BFLOAT16);
    double flops = 2 * queries * columns * (trial->token_count - (trial->row_count - 1) / 2.0);
    struct path name = path_format("%s, %s", trial->name, shape->is_fp8 ? "fp8" : "16-bit");
    enum bound bound = trial->least_share > 0 ? AT_LEAST : NO_TARGET;
    struct row memory = {
        name.text, bytes / seconds / 1e9, "GB/s", "device copy", samples_median(&figures->copies),
        bound,     trial->least_share};
    struct row arithmetic = {
        name.text, flops / seconds / 1e12, "TFLOP/s", "GEMM", samples_median(&figures->gemms),
        bound,     trial->least_share};
    bool is_memory = memory.value / memory.baseline > arithmetic.value / arithmetic.baseline;
    bench_report(scene->bench, is_memory ? memory : arithmetic);
}

static kvf_status measure(struct scene *scene, double *micros)
{
    struct figures figures = {0};
    TRY(set_scene(scene));
    TRY(take_samples(scene, &figures));
    double seconds = samples_median(&figures.calls);
    report_rate(scene, &figures, seconds);
    *micros = seconds * 1e6;
    if (has_turns(scene)) {
        struct path name = path_format("%s, in turns", scene->trial->name);
        bench_report(scene->bench,
                     (struct row){name.text, samples_median(&figures.turns) * 1e3, "ms", "one call",
                                  seconds * 1e3, scene->trial->row_count > 1 ? AT_MOST : NO_TARGET,
                                  1.05});
    }
    return KVF_OK;
}

static kvf_status run_trial(struct scene scene, bool is_fp8, double *micros)
{
    const struct trial *trial = scene.trial;
    scene.shape = (struct attention_shape){.head_count = trial->head_count,
                                           .kv_head_count = MAX(trial->kv_head_count, 1),
                                           .head_dim = trial->head_dim,
                                           .block_tokens = BLOCK_TOKENS,
                                           .scale = 1 / sqrtf((float)trial->head_dim),
                                           .latent_dim = trial->kv_head_count ? 0 : MAX_LATENT_DIM,
                                           .is_fp8 = is_fp8};
    struct device_params params = {.dtype = DTYPE_BFLOAT16,
                                   .max_rows = WRITTEN_ROWS,
                                   .max_sequences = trial->sequence_count,
                                   .head_count = trial->head_count,
                                   .head_dim = trial->head_dim};
    TRY_MODEL(&scene, scene.ops->open(&params, &scene.device));
    kvf_status status = measure(&scene, micros);
    scene.ops->close(scene.device);
    return status;
}

kvf_status bench_attention(struct bench *bench)
{
    struct scene scene = {.bench = bench};
    TRY(module_load("model_cuda", (const void **)&scene.ops));
    for (scene.trial = trials; scene.trial < trials + COUNT_OF(trials); scene.trial++) {
        double micros = 0;
        double fp8_micros = 0;
        TRY(run_trial(scene, false, &micros));
        TRY(run_trial(scene, true, &fp8_micros));
        if (scene.trial->row_count == 1) {
            struct path name = path_format("%s, fp8's time", scene.trial->name);
            bench_report(bench, (struct row){name.text, fp8_micros, "us", "16-bit", micros,
                                             scene.trial->kv_head_count ? AT_MOST : NO_TARGET, 1});
        }
    }
    return KVF_OK;
}
