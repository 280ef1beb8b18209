#include "engine/setup.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/digest.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "engine/state.h"

kvf_status engine_check_folder(const char *folder)
{
    struct config config;
    struct buffer text = {0};
    kvf_status status = config_read(folder, &config, &text);
    buffer_free(&text);
    return status;
}

// ---- The checkpoint ----

static kvf_status choose_dtype(struct engine *engine, const struct engine_params *params)
{
    const struct config *config = &engine->config;
    struct weight_part norm = {
        .dtype = DTYPE_BFLOAT16, .row_count = config->width, .column_count = 1};
    if (engine->tensors) {
        TRY(safetensors_find(engine->tensors, "model.norm.weight", &norm));
    }
    engine->model.dtype = params->dtype         ? *params->dtype
                          : config->names_dtype ? config->dtype
                                                : norm.dtype;
    return KVF_OK;
}

static kvf_status open_checkpoint(struct engine *engine, const struct engine_params *params)
{
    struct config *config = &engine->config;
    TRY(config_read(params->folder, config, &engine->config_text));
    if (params->max_model_len > config->context_tokens) {
        return FAIL(KVF_INVALID, "--max-model-len is %u, and the model's context has %u tokens",
                    params->max_model_len, config->context_tokens);
    }
    TRY(share_check(config, params->rank_count));
    engine->facts = (struct engine_facts){
        .vocabulary_size = config->vocabulary_size,
        .max_model_len = params->max_model_len ? params->max_model_len : config->context_tokens,
        .defaults = config->sampling,
        .has_store = params->socket_path != NULL,
    };
    TRY(params->seeds_weights ? KVF_OK : safetensors_open(params->folder, &engine->tensors));
    struct model *model = &engine->model;
    model->config = config;
    cache_lay_out(&model->cache, config, params->block_tokens);
    model->has_fp8_kv = params->has_fp8_kv;
    return choose_dtype(engine, params);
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

static uint64_t find_room(void *tiers, uint64_t prompt_bytes)
{
    return tiers_find_room(tiers, prompt_bytes);
}

static kvf_status open_tiers(struct engine *engine, const struct engine_params *params)
{
    struct tiers_params tiers = {
        .socket_path = params->socket_path,
        .name = params->name,
        .config_json = engine->config_text.data,
        .timeout_ms = params->store_timeout_ms,
        .handoff_timeout_ms = params->handoff_timeout_ms,
        .costs = &engine->costs,
        .always_loads = params->always_loads,
    };
    bool is_leader = ranks_own(engine->ranks) == 0;
    if (is_leader) {
        tiers.store_flags = params->store_flags;
        TRY(take_fingerprint(engine, params->folder, &tiers.fingerprint));
        TRY(tiers_open(&tiers, &engine->model, engine->ranks, &engine->tiers));
    }
    TRY(ranks_share(engine->ranks, &tiers.fingerprint, sizeof tiers.fingerprint));
    TRY(is_leader ? KVF_OK : follow_transfers(engine->ranks, &tiers, &engine->model));
    engine->stream = (struct stream){is_leader ? tiers_pages(engine->tiers) : follower_pages(),
                                     .model = &engine->model};
    if (engine->model.cache.slabs.token_count > 0) {
        engine->facts.find_room = find_room;
        engine->facts.context = engine->tiers;
    }
    return KVF_OK;
}

static kvf_status open_rank(struct engine *engine, const struct engine_params *params,
                            struct device_params *limits)
{
    TRY(engine_open_model(engine, params, limits));
    TRY(params->socket_path ? open_tiers(engine, params) : KVF_OK);
    return ranks_find_least(engine->ranks, &(uint64_t){0}); // all are ready
}

// It returns only in the leader. The followers inherit the checkpoint's mapping, so all ranks have
// the same files even if those are replaced.
static kvf_status open_ranks(struct engine *engine, const struct engine_params *params,
                             struct device_params *limits)
{
    struct ranks_params ranks = {params->rank_count, params->rank_timeout_ms, params->shares_gpus,
                                 mailbox_raise_alarm, &engine->mailbox};
    TRY(ranks_start(&ranks, &engine->ranks));
    kvf_status status = open_rank(engine, params, limits);
    if (ranks_own(engine->ranks) > 0) {
        ranks_leave(engine->ranks, status == KVF_OK ? engine_follow(engine) : status);
    }
    TRY(status == KVF_INVALID ? status : ranks_check(engine->ranks));
    return status;
}

static kvf_status start(struct engine *engine, const struct engine_params *params)
{
    struct device_params limits;
    TRY(open_checkpoint(engine, params));
    TRY(open_ranks(engine, params, &limits));
    struct scheduler_params scheduler = {
        .shape = &engine->model.cache.shape,
        .block_count = engine->model.cache.block_count,
        .max_sequences = limits.max_sequences,
        .max_rows = limits.max_rows,
        .max_drafts = params->max_drafts,
        .max_recomputes = params->max_recomputes,
        .max_long_rows = engine->model.cache.slabs.max_rows,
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
    ranks_dismiss(engine->ranks);
    tiers_close(engine->tiers);
    scheduler_close(&engine->scheduler);
    for (size_t i = 0; i < MARK_COUNT; i++) {
        free(engine->steps[i].works);
    }
    runner_close(engine->runner);
    if (engine->model.device) {
        engine->model.ops->close(engine->model.device);
    }
    ranks_close(engine->ranks);
    safetensors_close(engine->tensors);
    buffer_free(&engine->mailbox.events.tokens);
    buffer_free(&engine->taken.tokens);
    buffer_free(&engine->config_text);
    close_fd(&engine->mailbox.event_fd);
    free(engine);
}
