// Puts a rank's share of the model on its device. All ranks do this side by side.
#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "engine/state.h"
#include "kernels/kv/cuda_module.h"

enum {
    GPU_MAX_ROWS = 8192,
    CPU_MAX_ROWS = 512,
};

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
    TRY(engine_open_pool(engine, params, limits->max_rows));
    engine->costs = model_costs(&engine->config);
    return runner_warm_up(engine->runner, &engine->costs);
}
