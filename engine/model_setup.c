// Puts a rank's share of the model on its device. All ranks do this side by side, and agree on
// the size of the pool.
#include <stdio.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/state.h"
#include "kernels/kv/cuda_module.h"

// A GPU's pool takes this share of what the weights leave, less room for graphs and staging.
#define GPU_POOL_PERCENT 90
#define GPU_RESERVE_BYTES GIB
#define MOST_CPU_POOL_BYTES (4 * GIB)

enum {
    CPU_POOL_SHARE = 8, // of the machine's memory
    GPU_MAX_ROWS = 8192,
    CPU_MAX_ROWS = 512,
};

// ---- The device ----

static kvf_status open_with(struct model *model, const struct model_ops *ops, uint32_t default_rows,
                            const struct engine_params *params, struct device_params *limits)
{
    uint32_t max_rows = params->max_rows ? params->max_rows : default_rows;
    uint32_t max_sequences = MIN(params->max_sequences, max_rows);
    uint32_t thread_count = params->thread_count ? params->thread_count : machine_processor_count();
    const struct share *share = &model->share;
    *limits = (struct device_params){
        .thread_count = MAX(thread_count / share->rank_count, 1),
        .max_rows = max_rows,
        .max_sequences = max_sequences,
        .max_draws = MIN(max_rows, max_sequences * (1 + params->max_drafts)),
    };
    model_describe(model, limits);
    model->ops = ops;
    return model_explain(model, ops->open(limits, &model->device), "open the device");
}

// Loading cuBLASLt takes up to a second, which a machine with no GPU is spared.
static kvf_status load_cuda(enum device_choice choice, const struct model_ops **ops)
{
    const struct kv_cuda *cuda = NULL;
    int count = 0;
    if (choice == DEVICE_AUTO) {
        TRY(module_load("cuda", (const void **)&cuda));
        if (cuda->count_devices(&count) != KVF_OK) {
            return FAIL(KVF_UNAVAILABLE, "%s", cuda->last_error());
        }
    }
    return module_load("model_cuda", (const void **)ops);
}

static kvf_status open_device(struct model *model, const struct engine_params *params,
                              struct device_params *limits)
{
    if (params->device != DEVICE_CPU) {
        const struct model_ops *cuda = NULL;
        kvf_status status = load_cuda(params->device, &cuda);
        status = status == KVF_OK ? open_with(model, cuda, GPU_MAX_ROWS, params, limits)
                                  : KVF_UNAVAILABLE;
        if (status != KVF_UNAVAILABLE) {
            return status;
        }
        if (params->device == DEVICE_CUDA) {
            return FAIL(status, "--device cuda: %s", kvf_last_error());
        }
        if (model->share.rank == 0) {
            LOG_INFO("running on the CPU, since there is no GPU to use: %s", kvf_last_error());
        }
    }
    return open_with(model, model_ops_for_cpu(), CPU_MAX_ROWS, params, limits);
}

static kvf_status check_devices(struct engine *engine, const struct engine_params *params)
{
    struct device_facts facts;
    engine->model.ops->describe(engine->model.device, &facts);
    bool is_on_gpu = facts.memory == KVF_MEMORY_CUDA;
    uint64_t all_are_on_gpus = is_on_gpu;
    TRY(ranks_find_least(engine->ranks, &all_are_on_gpus));
    if (is_on_gpu && !all_are_on_gpus) {
        return FAIL(KVF_DEVICE_ERROR, "only some ranks found a GPU: --device cuda says why");
    }
    if (is_on_gpu && facts.device_count < params->rank_count && !params->shares_gpus) {
        return FAIL(KVF_INVALID, "--tp is %u, and CUDA finds %u GPU%s: see --share-gpus",
                    params->rank_count, facts.device_count, facts.device_count == 1 ? "" : "s");
    }
    engine->computes_from_files = engine->tensors && !is_on_gpu;
    return KVF_OK;
}

// A rank that failed to load would leave the others stuck in NCCL, so they first wait for all.
static kvf_status connect_ranks(struct engine *engine)
{
    struct model *model = &engine->model;
    model->collective_ops = collective_ops_for_cpu();
    if (model->ops != model_ops_for_cpu() &&
        module_load("nccl", (const void **)&model->collective_ops) != KVF_OK) {
        return FAIL(KVF_UNSUPPORTED, "--tp needs NCCL: %s", kvf_last_error());
    }
    TRY(ranks_find_least(engine->ranks, &(uint64_t){0}));
    return ranks_open_collective(engine->ranks, model->collective_ops, &model->collective);
}

// ---- The pool ----

// Its `free_bytes` become what every rank can have.
static kvf_status describe_for_all(struct engine *engine, struct device_facts *facts)
{
    engine->model.ops->describe(engine->model.device, facts);
    facts->free_bytes /= divide_up(ranks_count(engine->ranks), facts->device_count);
    return ranks_find_least(engine->ranks, &facts->free_bytes);
}

static void announce(const struct engine *engine, const struct engine_params *params,
                     const struct device_facts *facts, uint64_t size_bytes, uint32_t pool_tokens)
{
    if (pool_tokens < engine->facts.max_model_len) {
        LOG_WARNING("requests may have %u tokens, which the KV pool holds, and not the model's %u",
                    pool_tokens, engine->facts.max_model_len);
    }
    char ranks[32] = "";
    if (params->rank_count > 1) {
        snprintf(ranks, sizeof ranks, "%u ranks, each on ", params->rank_count);
    }
    LOG_INFO("running %s on %s%s, with %s of %s KV for %u tokens", params->name, ranks, facts->name,
             format_size(size_bytes).text, dtype_name(engine->model.dtype), pool_tokens);
}

static uint64_t default_pool_bytes(const struct device_facts *facts, uint32_t rank_count)
{
    if (facts->memory == KVF_MEMORY_HOST) {
        return MIN(MOST_CPU_POOL_BYTES, machine_memory_bytes() / CPU_POOL_SHARE) / rank_count;
    }
    uint64_t share = facts->free_bytes / 100 * GPU_POOL_PERCENT;
    return share - MIN(share, GPU_RESERVE_BYTES);
}

static kvf_status allocate_pool(struct engine *engine, const struct engine_params *params)
{
    struct model *model = &engine->model;
    struct device_facts facts;
    TRY(describe_for_all(engine, &facts));
    uint64_t block_bytes = cache_page_bytes(model) * engine->config.layer_count;
    uint64_t most_blocks = INT32_MAX / model->block_tokens; // slots are numbered in 31 bits
    uint64_t fitting =
        MIN(most_blocks, default_pool_bytes(&facts, params->rank_count) / block_bytes);
    uint32_t *length = &engine->facts.max_model_len;
    uint64_t useful = divide_up(*length, model->block_tokens) * (uint64_t)params->max_sequences;
    uint64_t block_count = params->block_count ? params->block_count : MIN(fitting, useful);
    uint64_t reserve_bytes = facts.memory == KVF_MEMORY_HOST ? 0 : GPU_RESERVE_BYTES;
    uint64_t spare_bytes = facts.free_bytes - MIN(facts.free_bytes, reserve_bytes);
    if (block_count > most_blocks || block_count > spare_bytes / block_bytes) {
        return FAIL(KVF_INVALID, "--kv-blocks asks for %s, and %s has %s free",
                    format_size(block_count * block_bytes).text, facts.name,
                    format_size(spare_bytes).text);
    }
    uint32_t pool_tokens = (uint32_t)block_count * model->block_tokens;
    if (pool_tokens < MAX(params->max_model_len, 2)) {
        return FAIL(KVF_INVALID,
                    "the KV pool holds %u tokens, too few for one request of %u: raise "
                    "--kv-blocks or lower --max-model-len",
                    pool_tokens, *length);
    }
    if (model->share.rank == 0) {
        announce(engine, params, &facts, block_count * block_bytes, pool_tokens);
    }
    *length = MIN(*length, pool_tokens);
    return cache_allocate(model, (uint32_t)block_count);
}

kvf_status engine_open_model(struct engine *engine, const struct engine_params *params,
                             struct device_params *limits)
{
    struct model *model = &engine->model;
    model->share = share_of(model->config, ranks_own(engine->ranks), ranks_count(engine->ranks));
    TRY(open_device(model, params, limits));
    TRY(check_devices(engine, params));
    TRY(model_load_weights(model, engine->tensors));
    TRY(model_allocate_activations(model, limits));
    TRY(runner_open(model, limits, engine->facts.max_model_len, &engine->runner));
    TRY(model->share.rank_count > 1 ? connect_ranks(engine) : KVF_OK);
    TRY(allocate_pool(engine, params));
    struct layer_work work = model_layer_work(&engine->config);
    engine->costs = (struct costs){.token_work = work.token, .pair_work = work.pair};
    return runner_warm_up(engine->runner, &engine->costs);
}
