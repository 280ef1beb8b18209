// Keys are taken in tiles that begin at multiples of TILE_KEYS in the sequence. Each tile gives
// each query a softmax of its own, and a query merges those from first to last. So the arithmetic
// is the same in prefill and decode, and whether one thread takes all the tiles or several share
// them.
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/cpu/pages.h"

enum {
    TILE_KEYS = PRODUCT_WIDTH_MULTIPLE,
    UNIT_QUERIES = 96,
    MOST_SPLIT_KEYS = 128 * 1024, // rows times their longest context
    DIRECT_QUERIES = 8,           // so few do not pay for widening the values first
};

// Of a softmax over some keys. Its weighted sum of values, not yet divided, is kept beside it.
struct mass {
    float largest; // score, as a power of two
    float sum;     // of 2 ^ (score - largest)
};

// Rows of `values`, `tile_sums` and `sums` are as long as the job's `width`.
struct workspace {
    float queries[UNIT_QUERIES * MAX_HEAD_DIM];
    float keys[MAX_HEAD_DIM * TILE_KEYS]; // [dimension][key]
    float values[TILE_KEYS * MAX_HEAD_DIM];
    float scores[UNIT_QUERIES * TILE_KEYS];
    float tile_sums[UNIT_QUERIES * MAX_HEAD_DIM];
    float sums[UNIT_QUERIES * MAX_HEAD_DIM];
    struct mass tile_masses[UNIT_QUERIES];
    struct mass masses[UNIT_QUERIES];
    const char *key_rows[MAX_HEAD_DIM]; // into `keys`
    const char *value_rows[TILE_KEYS];  // into `values` or the pages
};

struct attention_job {
    const struct device *device;
    const struct batch *batch;
    const struct attention_shape *shape;
    const float *qkv;
    const char *pages;
    float *out;
    uint32_t group; // query heads for each KV head
    uint32_t width; // the head size, padded
    uint32_t most_tiles;
    uint32_t split_count; // tasks for each unit; above 1 they leave their tiles in `tile_results`
};

struct span {
    uint32_t first;
    uint32_t end;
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
        unit->heads[i] = (sequence->first_row + row) * shape->head_count + head;
        unit->seen_keys[i] = (struct span){first, end};
        unit->keys = (struct span){MIN(unit->keys.first, first), end};
    }
}

static struct span tiles_of(struct span keys)
{
    return (struct span){keys.first / TILE_KEYS, (uint32_t)divide_up(keys.end, TILE_KEYS)};
}

// Counted from the tile's start, and empty if they do not meet.
static struct span within_tile(struct span keys, uint32_t tile)
{
    uint32_t start = tile * TILE_KEYS;
    return (struct span){MIN(MAX(keys.first, start) - start, TILE_KEYS),
                         MIN(MAX(keys.end, start) - start, TILE_KEYS)};
}

static void load_queries(const struct attention_job *job, const struct unit *unit, float *queries)
{
    const struct attention_shape *shape = job->shape;
    size_t dim = shape->head_dim;
    float scale = shape->scale * LOG2_E;
    for (uint32_t i = 0; i < unit->query_count; i++, queries += dim) {
        size_t row = unit->heads[i] / shape->head_count;
        const float *query = job->qkv + (unit->heads[i] + row * 2 * shape->kv_head_count) * dim;
        for (size_t j = 0; j < dim; j++) {
            queries[j] = query[j] * scale;
        }
    }
}

// Where each token's key and value lie. Zeros stand in for those that the unit does not see.
static void find_entries(const struct attention_job *job, const struct unit *unit, uint32_t tile,
                         const char *entries[TILE_KEYS])
{
    static const float zeros[2 * MAX_HEAD_DIM];
    for (size_t i = 0; i < TILE_KEYS; i++) {
        entries[i] = (const char *)zeros;
    }
    const struct attention_shape *shape = job->shape;
    const int32_t *blocks = job->batch->blocks + unit->sequence->first_block;
    size_t value_bytes = dtype_bytes(job->device->params.dtype);
    size_t entry_bytes = 2 * shape->head_dim * value_bytes;
    struct span seen = within_tile(unit->keys, tile);
    for (uint32_t i = seen.first; i < seen.end;) {
        uint32_t position = tile * TILE_KEYS + i;
        uint32_t place = position % shape->block_tokens;
        size_t index =
            cpu_key_index(shape, blocks[position / shape->block_tokens], unit->kv_head, place);
        const char *entry = job->pages + index * value_bytes;
        for (uint32_t end = MIN(i + shape->block_tokens - place, seen.end); i < end; i++) {
            entries[i] = entry;
            entry += entry_bytes;
        }
    }
}

// One entry of each quarter of a tile, since several streams arrive faster than one.
// Unless it is inlined, GCC takes this for a function without effect, and drops the calls.
INLINE void prefetch_entries(const char *const entries[TILE_KEYS], size_t first, size_t entry_bytes)
{
    for (size_t offset = 0; offset < entry_bytes; offset += LINE_BYTES) {
        for (size_t i = first; i < TILE_KEYS; i += TILE_KEYS / TRANSPOSED_ROWS) {
            __builtin_prefetch(entries[i] + offset);
        }
    }
}

// Fills `keys` and `value_rows`, and returns the dtype of the latter.
static enum dtype load_tile(const struct attention_job *job, const struct unit *unit, uint32_t tile,
                            struct workspace *space)
{
    const struct cpu_loops *loops = job->device->loops;
    enum dtype dtype = job->device->params.dtype;
    size_t dim = job->shape->head_dim;
    size_t key_bytes = dim * dtype_bytes(dtype);
    const char *entries[TILE_KEYS];
    const char *next_entries[TILE_KEYS];
    find_entries(job, unit, tile, entries);
    find_entries(job, unit, tile + 1, next_entries);
    for (size_t i = 0; i < TILE_KEYS; i += TRANSPOSED_ROWS) {
        prefetch_entries(next_entries, i / TRANSPOSED_ROWS, 2 * key_bytes);
        loops->transpose(dtype, entries + i, dim, space->keys + i, TILE_KEYS);
    }
    bool widens = unit->query_count > DIRECT_QUERIES || dim < job->width;
    for (size_t i = 0; i < TILE_KEYS; i++) {
        space->value_rows[i] = entries[i] + key_bytes;
        if (widens) {
            float *value = space->values + i * job->width;
            loops->widen(dtype, space->value_rows[i], dim, value);
            space->value_rows[i] = (const char *)value;
        }
    }
    return widens ? DTYPE_FLOAT32 : dtype;
}

// Fills `tile_masses` and `tile_sums` for the queries that see any of the tile.
static void attend_to_tile(const struct attention_job *job, const struct unit *unit, uint32_t tile,
                           struct workspace *space)
{
    const struct cpu_loops *loops = job->device->loops;
    uint32_t dim = job->shape->head_dim;
    enum dtype value_dtype = load_tile(job, unit, tile, space);
    loops->multiply(&(struct product){{space->queries, dim},
                                      space->key_rows,
                                      DTYPE_FLOAT32,
                                      space->scores,
                                      unit->query_count,
                                      dim,
                                      TILE_KEYS});
    for (uint32_t i = 0; i < unit->query_count; i++) {
        float *scores = space->scores + i * TILE_KEYS;
        struct span seen = within_tile(unit->seen_keys[i], tile);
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
    }
    loops->multiply(&(struct product){{space->scores, TILE_KEYS},
                                      space->value_rows,
                                      value_dtype,
                                      space->tile_sums,
                                      unit->query_count,
                                      within_tile(unit->keys, tile).end,
                                      job->width});
}

static void begin_merging(const struct attention_job *job, struct mass *mass, float *sums)
{
    *mass = (struct mass){-INFINITY, 0};
    memset(sums, 0, job->width * sizeof *sums);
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
    size_t dim = job->shape->head_dim;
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
    size_t width = round_up(params->head_dim, PRODUCT_WIDTH_MULTIPLE);
    return sizeof(float) * result_floats(width) * params->head_count * MOST_SPLIT_KEYS / TILE_KEYS;
}

static float *find_result(const struct attention_job *job, size_t head, uint32_t tile)
{
    return job->device->tile_results + (head * job->most_tiles + tile) * result_floats(job->width);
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
    for (size_t i = 0; i < job->shape->head_dim; i++) {
        space->key_rows[i] = (const char *)(space->keys + i * TILE_KEYS);
    }
    if (job->width > job->shape->head_dim) { // leftovers in the padding could be slow subnormals
        memset(space->values, 0, sizeof(float) * TILE_KEYS * job->width);
    }
    for (uint32_t i = 0; i < unit.query_count; i++) {
        begin_merging(job, &space->masses[i], space->sums + i * job->width);
    }
    struct span tiles = tiles_of(unit.keys);
    uint32_t count = tiles.end - tiles.first;
    uint32_t share = task % job->split_count;
    uint32_t end = tiles.first + count * (share + 1) / job->split_count;
    for (uint32_t tile = tiles.first + count * share / job->split_count; tile < end; tile++) {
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
        begin_merging(job, &mass, space->sums);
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

void cpu_attend(struct device *device, const struct batch *batch,
                const struct attention_shape *shape, const void *qkv, const void *pages, void *out)
{
    ASSERT(shape->head_dim <= MAX_HEAD_DIM && shape->head_count % shape->kv_head_count == 0);
    struct attention_job job = {
        .device = device,
        .batch = batch,
        .shape = shape,
        .qkv = qkv,
        .pages = pages,
        .out = out,
        .group = shape->head_count / shape->kv_head_count,
        .width = (uint32_t)round_up(shape->head_dim, PRODUCT_WIDTH_MULTIPLE),
    };
    uint32_t unit_count = 0;
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        uint32_t tiles = (uint32_t)divide_up(batch->sequences[i].token_count, TILE_KEYS);
        job.most_tiles = MAX(job.most_tiles, tiles);
        unit_count += count_units(&job, &batch->sequences[i]);
    }
    if (unit_count == 0) {
        return;
    }
    job.split_count = choose_split_count(&job, unit_count);
    thread_pool_run(device->pool, run_task, &job, unit_count * job.split_count);
    if (job.split_count > 1) {
        thread_pool_run(device->pool, merge_results, &job, unit_count);
    }
}

void cpu_attend_turn(struct device *device, const struct turn *turn,
                     const struct attention_shape *shape, const void *qkv, const void *pages,
                     void *out)
{
    (void)device;
    (void)turn;
    (void)shape;
    (void)qkv;
    (void)pages;
    (void)out;
    ASSERT(false);
}
