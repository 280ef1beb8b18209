#include "engine/setup.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/digest.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"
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

kvf_status engine_check_folder(const char *folder)
{
    struct config config;
    struct buffer text = {0};
    kvf_status status = config_read(folder, &config, &text);
    buffer_free(&text);
    return status;
}

// ---- The device ----

static kvf_status choose_dtype(struct engine *engine, const struct engine_params *params)
{
    const struct config *config = &engine->config;
    struct weight_part norm = {
        .dtype = DTYPE_BFLOAT16, .row_count = config->width, .column_count = 1};
    if (engine->tensors) {
        TRY(safetensors_find(engine->tensors, "model.norm.weight", &norm));
    }
    engine->model.kv_dtype = params->dtype         ? *params->dtype
                             : config->names_dtype ? config->dtype
                                                   : norm.dtype;
    return KVF_OK;
}

static kvf_status open_with(struct model *model, const struct model_ops *ops, uint32_t default_rows,
                            const struct engine_params *params, struct device_params *limits)
{
    const struct config *config = model->config;
    uint32_t max_rows = params->max_rows ? params->max_rows : default_rows;
    uint32_t max_sequences = MIN(params->max_sequences, max_rows);
    *limits = (struct device_params){
        .dtype = model->kv_dtype,
        .thread_count = params->thread_count ? params->thread_count : machine_processor_count(),
        .max_rows = max_rows,
        .max_sequences = max_sequences,
        .max_draws = MIN(max_rows, max_sequences * (1 + params->max_drafts)),
        .max_width =
            MAX(MAX(config->width, config->mlp_width), config->head_count * config->head_dim),
        .head_count = config->head_count,
        .head_dim = config->head_dim,
        .vocabulary_size = config->vocabulary_size,
    };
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
        LOG_INFO("running on the CPU, since there is no GPU to use: %s", kvf_last_error());
    }
    return open_with(model, model_ops_for_cpu(), CPU_MAX_ROWS, params, limits);
}

// ---- The model ----

static uint64_t default_pool_bytes(const struct device_facts *facts)
{
    if (facts->memory == KVF_MEMORY_HOST) {
        return MIN(MOST_CPU_POOL_BYTES, machine_memory_bytes() / CPU_POOL_SHARE);
    }
    uint64_t share = facts->free_bytes / 100 * GPU_POOL_PERCENT;
    return share - MIN(share, GPU_RESERVE_BYTES);
}

static kvf_status allocate_pool(struct engine *engine, const struct engine_params *params)
{
    struct model *model = &engine->model;
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    uint64_t block_bytes = model_page_bytes(model) * engine->config.layer_count;
    uint64_t most_blocks = INT32_MAX / model->block_tokens; // slots are numbered in 31 bits
    uint64_t fitting = MIN(most_blocks, default_pool_bytes(&facts) / block_bytes);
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
    if (pool_tokens < *length) {
        LOG_WARNING("requests may have %u tokens, which the KV pool holds, and not the model's %u",
                    pool_tokens, *length);
        *length = pool_tokens;
    }
    LOG_INFO("running %s on %s, with %s of %s KV for %u tokens", params->name, facts.name,
             format_size(block_count * block_bytes).text, dtype_name(model->kv_dtype), pool_tokens);
    engine->computes_from_files = engine->tensors && facts.memory == KVF_MEMORY_HOST;
    return model_allocate_pages(model, (uint32_t)block_count);
}

static kvf_status open_model(struct engine *engine, const struct engine_params *params,
                             struct device_params *limits)
{
    struct config *config = &engine->config;
    TRY(config_read(params->folder, config, &engine->config_text));
    if (params->max_model_len > config->context_tokens) {
        return FAIL(KVF_INVALID, "--max-model-len is %u, and the model's context has %u tokens",
                    params->max_model_len, config->context_tokens);
    }
    engine->facts = (struct engine_facts){
        .vocabulary_size = config->vocabulary_size,
        .max_model_len = params->max_model_len ? params->max_model_len : config->context_tokens,
        .defaults = config->sampling,
    };
    TRY(params->seeds_weights ? KVF_OK : safetensors_open(params->folder, &engine->tensors));
    struct model *model = &engine->model;
    model->config = config;
    model->block_tokens = params->block_tokens;
    TRY(choose_dtype(engine, params));
    TRY(open_device(model, params, limits));
    TRY(model_load_weights(model, engine->tensors));
    TRY(model_allocate_activations(model, limits->max_rows));
    TRY(runner_open(model, limits, engine->facts.max_model_len, &engine->runner));
    TRY(allocate_pool(engine, params));
    return runner_warm_up(engine->runner);
}

// ---- The store and the scheduler ----

static kvf_status take_fingerprint(const struct engine *engine, const char *folder,
                                   kvf_digest *fingerprint)
{
    if (!engine->tensors) {
        struct hasher hasher = hasher_start("kvferry seeded weights " KVF_VERSION);
        *fingerprint = hasher_finish(&hasher);
        return KVF_OK;
    }
    TRY(kvf_fingerprint(folder, fingerprint));
    return safetensors_check_unchanged(engine->tensors, true);
}

static kvf_status open_tiers(struct engine *engine, const struct engine_params *params)
{
    struct tiers_params tiers = {
        .socket_path = params->socket_path,
        .store_flags = params->store_flags,
        .name = params->name,
        .config_json = engine->config_text.data,
        .timeout_ms = params->store_timeout_ms,
    };
    TRY(take_fingerprint(engine, params->folder, &tiers.fingerprint));
    return tiers_open(&tiers, &engine->model, &engine->tiers);
}

static kvf_status start(struct engine *engine, const struct engine_params *params)
{
    struct device_params limits;
    TRY(open_model(engine, params, &limits));
    TRY(params->socket_path ? open_tiers(engine, params) : KVF_OK);
    struct scheduler_params scheduler = {
        .block_count = engine->model.block_count,
        .max_sequences = limits.max_sequences,
        .max_rows = limits.max_rows,
        .max_drafts = params->max_drafts,
        .chunk_tokens = KVF_MAX_CHUNK_TOKENS,
        .ignores_priority = params->ignores_priority,
        .hooks = engine_hooks(engine),
    };
    TRY(scheduler_open(&engine->scheduler, &scheduler));
    for (size_t i = 0; i < MARK_COUNT; i++) {
        engine->steps[i].works = calloc(limits.max_sequences, sizeof(struct work));
        TRY(engine->steps[i].works ? KVF_OK : FAIL_NO_MEMORY());
    }
    // The CPU computes a step as it is launched, so a second would only hold back the first's
    // tokens.
    uint32_t default_steps = engine->model.ops == model_ops_for_cpu() ? 1 : MARK_COUNT;
    engine->steps_in_flight = params->steps_in_flight ? params->steps_in_flight : default_steps;
    engine->mailbox.event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (engine->mailbox.event_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make an eventfd: %s", error_text(errno));
    }
    TRY(thread_start(&engine->thread, "kvf-engine", engine_run, engine));
    engine->has_thread = true;
    return KVF_OK;
}

kvf_status engine_open(const struct engine_params *params, struct engine **opened)
{
    struct engine *engine = calloc(1, sizeof *engine);
    TRY(engine ? KVF_OK : FAIL_NO_MEMORY());
    struct mailbox *mailbox = &engine->mailbox;
    *mailbox = (struct mailbox){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_mail = PTHREAD_COND_INITIALIZER,
        .event_fd = -1,
        .arrivals = TAILQ_HEAD_INITIALIZER(mailbox->arrivals),
        .aborts = TAILQ_HEAD_INITIALIZER(mailbox->aborts),
        .events.ended = TAILQ_HEAD_INITIALIZER(mailbox->events.ended),
    };
    TAILQ_INIT(&engine->taken.ended);
    kvf_status status = start(engine, params);
    if (status != KVF_OK) {
        engine_close(engine);
        return status;
    }
    *opened = engine;
    return KVF_OK;
}

void engine_close(struct engine *engine)
{
    if (!engine) {
        return;
    }
    if (engine->has_thread) {
        pthread_mutex_lock(&engine->mailbox.lock);
        engine->mailbox.is_closing = true;
        pthread_cond_signal(&engine->mailbox.has_mail);
        pthread_mutex_unlock(&engine->mailbox.lock);
        pthread_join(engine->thread, NULL);
    }
    tiers_close(engine->tiers);
    scheduler_close(&engine->scheduler);
    for (size_t i = 0; i < MARK_COUNT; i++) {
        free(engine->steps[i].works);
    }
    runner_close(engine->runner);
    if (engine->model.device) {
        engine->model.ops->close(engine->model.device);
    }
    safetensors_close(engine->tensors);
    buffer_free(&engine->mailbox.events.tokens);
    buffer_free(&engine->taken.tokens);
    buffer_free(&engine->config_text);
    close_fd(&engine->mailbox.event_fd);
    free(engine);
}
