// Keys are taken in tiles that begin at multiples of TILE_KEYS in the sequence. Each tile gives
// each query a softmax of its own, and a query merges those from first to last. So the arithmetic
// is the same in prefill and decode, whether one thread takes all the tiles or several share
// them, and whether they come at once or in turns.
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/cpu/key_tile.h"

enum {
    UNIT_QUERIES = 96,
    MOST_SPLIT_KEYS = 128 * 1024, // rows times their longest context
    MOST_RESULTS_BYTES = 256 << 20,
};

_Static_assert(TURN_KEY_MULTIPLE % TILE_KEYS == 0, "a turn must not cut a tile");

// Of a softmax over some keys. Its weighted sum of values, not yet divided, is kept beside it.
struct mass {
    float largest; // score, as a power of two
    float sum;     // of 2 ^ (score - largest)
};

// Rows of `tile_sums` and `sums` are as long as the job's `width`.
struct workspace {
    struct key_tile tile;
    _Alignas(LINE_BYTES) float queries[UNIT_QUERIES * MAX_KEY_DIM];
    float scores[UNIT_QUERIES * TILE_KEYS];
    float tile_sums[UNIT_QUERIES * MAX_VALUE_DIM];
    float sums[UNIT_QUERIES * MAX_VALUE_DIM];
    struct mass tile_masses[UNIT_QUERIES];
    struct mass masses[UNIT_QUERIES];
};

struct attention_job {
    const struct device *device;
    const struct batch *batch;
    const struct attention_shape *shape;
    const float *qkv;
    const char *pages;
    struct span keys; // that are on the device
    float *carry;     // has the sums and then the mass of the keys before those
    float *out;       // NULL if more keys will follow

    struct page_layout layout;
    uint32_t group; // query heads for each KV head
    uint32_t width; // of a value, padded
    uint32_t most_tiles;
    uint32_t split_count; // tasks for each unit; above 1 they leave their tiles in `tile_results`
};

// Up to UNIT_QUERIES queries that share a sequence and a KV head. They count by row, then head.
struct unit {
    const struct batch_sequence *sequence;
    uint32_t kv_head;
    uint32_t first_query;
    uint32_t query_count;
    struct span keys;                    // that any of them sees
    struct span seen_keys[UNIT_QUERIES]; // by each
    uint32_t heads[UNIT_QUERIES];        // row * head_count + head
};

size_t cpu_attention_scratch_bytes(void)
{
    return sizeof(struct workspace);
}

static uint32_t count_units(const struct attention_job *job, const struct batch_sequence *sequence)
{
    return (uint32_t)divide_up(sequence->row_count * job->group, UNIT_QUERIES) *
           job->shape->kv_head_count;
}

// Counts from the batch's end, where the longest units are, so that the short ones fill the gaps.
static void find_unit(const struct attention_job *job, uint32_t index, struct unit *unit)
{
    const struct attention_shape *shape = job->shape;
    const struct batch_sequence *sequence = job->batch->sequences + job->batch->sequence_count - 1;
    for (; index >= count_units(job, sequence); sequence--) {
        index -= count_units(job, sequence);
    }
    index = count_units(job, sequence) - 1 - index;
    unit->sequence = sequence;
    unit->kv_head = index % shape->kv_head_count;
    unit->first_query = index / shape->kv_head_count * UNIT_QUERIES;
    unit->query_count = MIN(UNIT_QUERIES, sequence->row_count * job->group - unit->first_query);
    unit->keys = (struct span){UINT32_MAX, 0};
    for (uint32_t i = 0; i < unit->query_count; i++) {
        uint32_t row = (unit->first_query + i) / job->group;
        uint32_t head = unit->kv_head * job->group + (unit->first_query + i) % job->group;
        uint32_t end = sequence->token_count - (sequence->row_count - 1 - row);
        uint32_t first = shape->window_tokens == 0 ? 0 : end - MIN(end, shape->window_tokens);
        first = MAX(first, job->keys.first);
        end = MIN(end, job->keys.end);
        unit->heads[i] = (sequence->first_row + row) * shape->head_count + head;
        unit->seen_keys[i] = (struct span){first, end};
        unit->keys = (struct span){MIN(unit->keys.first, first), end};
    }
}

static size_t qkv_width(const struct attention_shape *shape)
{
    size_t kv_heads = shape->latent_dim ? 0 : 2 * shape->kv_head_count;
    return (shape->head_count + kv_heads) * shape->head_dim;
}

static void load_queries(const struct attention_job *job, const struct unit *unit, float *queries)
{
    const struct attention_shape *shape = job->shape;
    size_t dim = shape->head_dim;
    float scale = shape->scale * LOG2_E;
    for (uint32_t i = 0; i < unit->query_count; i++, queries += dim) {
        size_t row = unit->heads[i] / shape->head_count;
        const float *query =
            job->qkv + row * qkv_width(shape) + unit->heads[i] % shape->head_count * dim;
        for (size_t j = 0; j < dim; j++) {
            queries[j] = query[j] * scale;
        }
    }
}

static void scale_by_key(float *restrict row, const float *restrict scales)
{
    for (size_t key = 0; key < TILE_KEYS; key++) {
        row[key] *= scales[key];
    }
}

// Fills `tile_masses` and `tile_sums` for the queries that see any of the loaded tile.
static void attend_to_tile(const struct attention_job *job, const struct unit *unit, uint32_t tile,
                           struct workspace *space)
{
    const struct cpu_loops *loops = job->device->loops;
    uint32_t dim = job->shape->head_dim;
    bool has_scales = scales_apart_bytes(job->shape) > 0;
    loops->multiply(&(struct product){{space->queries, dim},
                                      space->tile.key_rows,
                                      DTYPE_FLOAT32,
                                      space->scores,
                                      unit->query_count,
                                      dim,
                                      TILE_KEYS});
    for (uint32_t i = 0; i < unit->query_count; i++) {
        float *scores = space->scores + i * TILE_KEYS;
        struct span seen = within_tile(unit->seen_keys[i], tile);
        if (has_scales) {
            scale_by_key(scores, space->tile.key_scales);
        }
        for (uint32_t key = 0; key < seen.first; key++) {
            scores[key] = -INFINITY;
        }
        for (uint32_t key = seen.end; key < TILE_KEYS; key++) {
            scores[key] = -INFINITY;
        }
        space->tile_masses[i].largest = loops->largest(scores, TILE_KEYS);
    }
    for (uint32_t i = 0; i < unit->query_count; i++) {
        float *scores = space->scores + i * TILE_KEYS;
        struct mass *mass = &space->tile_masses[i];
        mass->sum = loops->exponentiate(scores, TILE_KEYS, mass->largest, 1, scores);
        if (has_scales) {
            scale_by_key(scores, space->tile.value_scales);
        }
    }
    loops->multiply(&(struct product){{space->scores, TILE_KEYS},
                                      space->tile.value_rows,
                                      space->tile.value_dtype,
                                      space->tile_sums,
                                      unit->query_count,
                                      within_tile(unit->keys, tile).end,
                                      job->width});
}

static float *find_carry(const struct attention_job *job, size_t head)
{
    return job->carry + head * (value_dim(job->shape) + CARRY_EXTRA_FLOATS);
}

static void begin_merging(const struct attention_job *job, struct mass *mass, float *sums,
                          size_t head)
{
    *mass = (struct mass){-INFINITY, 0};
    memset(sums, 0, job->width * sizeof *sums);
    if (job->keys.first > 0) {
        size_t dim = value_dim(job->shape);
        memcpy(sums, find_carry(job, head), dim * sizeof *sums);
        memcpy(mass, find_carry(job, head) + dim, sizeof *mass);
    }
}

static void merge(const struct attention_job *job, struct mass *mass, float *sums,
                  struct mass tile_mass, const float *tile_sums)
{
    bool rises = tile_mass.largest > mass->largest;
    float shrink = exp2f(-fabsf(tile_mass.largest - mass->largest));
    float keep = rises ? shrink : 1;
    float take = rises ? 1 : shrink;
    *mass = (struct mass){rises ? tile_mass.largest : mass->largest,
                          mass->sum * keep + tile_mass.sum * take};
    job->device->loops->blend(sums, keep, tile_sums, take, job->width);
}

static void end_merging(const struct attention_job *job, struct mass mass, const float *sums,
                        size_t head)
{
    size_t dim = value_dim(job->shape);
    if (!job->out) {
        memcpy(find_carry(job, head), sums, dim * sizeof *sums);
        memcpy(find_carry(job, head) + dim, &mass, sizeof mass);
        return;
    }
    float scale = mass.sum == 0 ? 0 : 1 / mass.sum; // padding has seen nothing
    for (size_t i = 0; i < dim; i++) {
        job->out[head * dim + i] = sums[i] * scale;
    }
}

// A result is the sums and then the mass, in whole cache lines.
static size_t result_floats(size_t width)
{
    return width + LINE_BYTES / sizeof(float);
}

size_t cpu_tile_results_bytes(const struct device_params *params)
{
    size_t width = round_up(MIN(params->head_dim, MAX_VALUE_DIM), PRODUCT_WIDTH_MULTIPLE);
    size_t count = (size_t)params->head_count * MOST_SPLIT_KEYS / TILE_KEYS;
    return MIN(count * result_floats(width) * sizeof(float), MOST_RESULTS_BYTES);
}

static float *find_result(const struct attention_job *job, size_t head, uint32_t tile)
{
    size_t index = head * job->most_tiles + (tile - job->keys.first / TILE_KEYS);
    return job->device->tile_results + index * result_floats(job->width);
}

static void take_tile(const struct attention_job *job, const struct unit *unit, uint32_t tile,
                      struct workspace *space)
{
    for (uint32_t i = 0; i < unit->query_count; i++) {
        struct span seen = within_tile(unit->seen_keys[i], tile);
        const float *tile_sums = space->tile_sums + i * job->width;
        if (seen.first == seen.end) {
            continue;
        }
        if (job->split_count == 1) {
            merge(job, &space->masses[i], space->sums + i * job->width, space->tile_masses[i],
                  tile_sums);
        } else {
            float *result = find_result(job, unit->heads[i], tile);
            memcpy(result, tile_sums, job->width * sizeof *result);
            memcpy(result + job->width, &space->tile_masses[i], sizeof(struct mass));
        }
    }
}

static void run_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    struct workspace *space = cpu_scratch(job->device, thread);
    struct unit unit;
    find_unit(job, task / job->split_count, &unit);
    load_queries(job, &unit, space->queries);
    key_tile_prepare(&space->tile, job->shape);
    for (uint32_t i = 0; job->split_count == 1 && i < unit.query_count; i++) {
        begin_merging(job, &space->masses[i], space->sums + i * job->width, unit.heads[i]);
    }
    struct key_source source = {
        .loops = job->device->loops,
        .layout = &job->layout,
        .pages = job->pages,
        .blocks = job->batch->blocks,
        .first_block = unit.sequence->first_block,
        .kv_head = unit.kv_head,
        .keys = unit.keys,
        .query_count = unit.query_count,
    };
    struct span tiles = tiles_of(unit.keys);
    uint32_t count = tiles.end - tiles.first;
    uint32_t share = task % job->split_count;
    uint32_t end = tiles.first + count * (share + 1) / job->split_count;
    for (uint32_t tile = tiles.first + count * share / job->split_count; tile < end; tile++) {
        key_tile_load(&space->tile, &source, tile);
        attend_to_tile(job, &unit, tile, space);
        take_tile(job, &unit, tile, space);
    }
    for (uint32_t i = 0; job->split_count == 1 && i < unit.query_count; i++) {
        end_merging(job, space->masses[i], space->sums + i * job->width, unit.heads[i]);
    }
}

static void merge_results(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    struct workspace *space = cpu_scratch(job->device, thread);
    struct unit unit;
    find_unit(job, task, &unit);
    for (uint32_t i = 0; i < unit.query_count; i++) {
        struct mass mass;
        begin_merging(job, &mass, space->sums, unit.heads[i]);
        struct span tiles = tiles_of(unit.seen_keys[i]);
        for (uint32_t tile = tiles.first; tile < tiles.end; tile++) {
            const float *result = find_result(job, unit.heads[i], tile);
            struct mass tile_mass;
            memcpy(&tile_mass, result + job->width, sizeof tile_mass);
            merge(job, &mass, space->sums, tile_mass, result);
        }
        end_merging(job, mass, space->sums, unit.heads[i]);
    }
}

// Units are split only when they are too few to keep the threads busy.
static uint32_t choose_split_count(const struct attention_job *job, uint32_t unit_count)
{
    uint64_t heads = (uint64_t)job->batch->row_count * job->shape->head_count;
    uint64_t results_bytes = heads * job->most_tiles * result_floats(job->width) * sizeof(float);
    if (!job->device->tile_results ||
        results_bytes > cpu_tile_results_bytes(&job->device->params)) {
        return 1;
    }
    uint32_t wanted = job->device->params.thread_count * TASKS_PER_THREAD / unit_count;
    return MAX(MIN(wanted, job->most_tiles / 2), 1);
}

// Fills in the job from `layout` on.
static void run_job(struct attention_job *job)
{
    const struct attention_shape *shape = job->shape;
    ASSERT(shape->head_dim <= (shape->latent_dim ? MAX_KEY_DIM : MAX_HEAD_DIM));
    ASSERT(shape->latent_dim <= MAX_LATENT_DIM && shape->head_count % shape->kv_head_count == 0);
    job->layout = cpu_page_layout(shape, job->device->params.dtype);
    job->group = shape->head_count / shape->kv_head_count;
    job->width = padded_value_dim(shape);
    uint32_t unit_count = 0;
    for (uint32_t i = 0; i < job->batch->sequence_count; i++) {
        const struct batch_sequence *sequence = &job->batch->sequences[i];
        uint32_t key_count = MIN(sequence->token_count, job->keys.end) - job->keys.first;
        job->most_tiles = MAX(job->most_tiles, (uint32_t)divide_up(key_count, TILE_KEYS));
        unit_count += count_units(job, sequence);
    }
    if (unit_count == 0) {
        return;
    }
    job->split_count = choose_split_count(job, unit_count);
    thread_pool_run(job->device->pool, run_task, job, unit_count * job->split_count);
    if (job->split_count > 1) {
        thread_pool_run(job->device->pool, merge_results, job, unit_count);
    }
}

void cpu_attend(struct device *device, const struct batch *batch,
                const struct attention_shape *shape, const void *qkv, const void *pages, void *out)
{
    run_job(&(struct attention_job){
        .device = device,
        .batch = batch,
        .shape = shape,
        .qkv = qkv,
        .pages = pages,
        .keys = {0, UINT32_MAX},
        .out = out,
    });
}

void cpu_attend_turn(struct device *device, const struct turn *turn,
                     const struct attention_shape *shape, const void *qkv, const void *pages,
                     void *out)
{
    struct batch_sequence sequence = {
        .row_count = turn->row_count,
        .token_count = turn->first_position + turn->row_count,
        .first_block = -(int32_t)(turn->first_key / shape->block_tokens),
    };
    bool is_last = turn->end_key == sequence.token_count;
    ASSERT(turn->first_key % MAX(TURN_KEY_MULTIPLE, shape->block_tokens) == 0);
    ASSERT(turn->first_key <= MIN(turn->end_key, turn->first_position));
    ASSERT(shape->window_tokens == 0 && (is_last || turn->end_key <= turn->first_position));
    size_t out_width = (size_t)shape->head_count * value_dim(shape);
    run_job(&(struct attention_job){
        .device = device,
        .batch = &(struct batch){.sequences = &sequence,
                                 .blocks = turn->blocks,
                                 .row_count = turn->row_count,
                                 .sequence_count = 1},
        .shape = shape,
        .qkv = (const float *)qkv + turn->first_row * qkv_width(shape),
        .pages = pages,
        .keys = {turn->first_key, turn->end_key},
        .carry = turn->carry,
        .out = is_last ? (float *)out + turn->first_row * out_width : NULL,
    });
}
