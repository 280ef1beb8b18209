// The scheduler hands over only blocks that no step in flight writes to, so no transfer has to
// wait for the device's stream.
#include "engine/tiers.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"

#define LOOKUP_GRACE_NS (2 * NS_PER_MS)
#define SAVE_PATIENCE_NS (500 * NS_PER_MS) // while a sequence waits for its blocks
#define COMPLAINT_GAP_NS (10 * NS_PER_SECOND)

struct transfer {
    STAILQ_ENTRY(transfer) link;
    struct sequence *sequence;
    struct tiers_entry *entry;
    uint64_t started_ns;
    uint32_t first_token;
    bool is_restore;
    kvf_status lookup_status;
    kvf_match match;
    kvf_op *op; // NULL if a restore has nothing to load
};

STAILQ_HEAD(transfer_queue, transfer);

struct tiers {
    kvf_client *client;
    kvf_namespace *space;
    kvf_pages *pages;
    uint32_t timeout_ms;

    struct transfer_queue moving;
    uint32_t transfer_count;
    bool has_new_lookups;
    uint64_t complained_ns;
    struct tiers_counts counts;

    // A restore's prompt is the lookup thread's from `asking` until `answered`.
    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct transfer_queue asking;
    struct transfer_queue answered;
    bool is_closing;
};

static kvf_status update_prompt(const struct tiers *tiers, const struct sequence *sequence,
                                struct tiers_entry *entry)
{
    if (!entry->prompt) {
        kvf_prompt_params params = KVF_INIT(kvf_prompt_params, .salt = entry->salt);
        TRY(kvf_prompt_create(tiers->space, &params, &entry->prompt));
    }
    uint32_t length = kvf_prompt_length(entry->prompt);
    return kvf_prompt_append(entry->prompt, sequence->tokens + length,
                             sequence->token_count - length);
}

static kvf_status start_op(const struct tiers *tiers, struct transfer *transfer,
                           uint32_t first_token, uint32_t end_token)
{
    transfer->first_token = first_token;
    kvf_block_table table = {transfer->sequence->blocks, transfer->sequence->block_count};
    kvf_transfer_params params =
        KVF_INIT(kvf_transfer_params, .prompt = transfer->entry->prompt, .tables = &table,
                 .table_count = 1, .first_token = first_token, .end_token = end_token,
                 .stored_tokens = transfer->match.stored_tokens, .timeout_ms = tiers->timeout_ms,
                 .flags = KVF_TRANSFER_UNORDERED);
    return (transfer->is_restore ? kvf_load : kvf_store)(tiers->pages, &params, &transfer->op);
}

// ---- The lookup thread ----

static kvf_status look_up_and_load(const struct tiers *tiers, struct transfer *transfer)
{
    const struct sequence *sequence = transfer->sequence;
    kvf_lookup_params params = KVF_INIT(kvf_lookup_params, .spare_tokens = 1);
    TRY(update_prompt(tiers, sequence, transfer->entry));
    TRY(kvf_lookup(tiers->client, transfer->entry->prompt, &params, &transfer->match));
    // To add part of a block to a device hit, computing is quicker than moving its whole chunk.
    uint32_t first = sequence->planned_count;
    bool gains = first == 0 || transfer->match.tokens >= first + sequence->block_tokens;
    return gains ? start_op(tiers, transfer, first, transfer->match.tokens) : KVF_OK;
}

static void *run_lookups(void *argument)
{
    struct tiers *tiers = argument;
    pthread_mutex_lock(&tiers->lock);
    while (!tiers->is_closing) {
        struct transfer *transfer = STAILQ_FIRST(&tiers->asking);
        if (!transfer) {
            pthread_cond_wait(&tiers->changed, &tiers->lock);
            continue;
        }
        pthread_mutex_unlock(&tiers->lock);
        transfer->lookup_status = look_up_and_load(tiers, transfer);
        pthread_mutex_lock(&tiers->lock);
        STAILQ_REMOVE_HEAD(&tiers->asking, link);
        STAILQ_INSERT_TAIL(&tiers->answered, transfer, link);
        pthread_cond_broadcast(&tiers->changed);
    }
    pthread_mutex_unlock(&tiers->lock);
    return NULL;
}

// ---- The engine's thread ----

static struct transfer *transfer_create(struct sequence *sequence, struct tiers_entry *entry,
                                        bool is_restore)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (transfer) {
        *transfer = (struct transfer){
            .sequence = sequence,
            .entry = entry,
            .started_ns = clock_now_ns(),
            .is_restore = is_restore,
            .match.size = sizeof(kvf_match),
        };
    }
    return transfer;
}

bool tiers_restore(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry)
{
    struct transfer *transfer = transfer_create(sequence, entry, true);
    if (!transfer) {
        return false;
    }
    pthread_mutex_lock(&tiers->lock);
    STAILQ_INSERT_TAIL(&tiers->asking, transfer, link);
    pthread_cond_broadcast(&tiers->changed);
    pthread_mutex_unlock(&tiers->lock);
    tiers->transfer_count++;
    tiers->has_new_lookups = true;
    return true;
}

bool tiers_save(struct tiers *tiers, struct sequence *sequence, struct tiers_entry *entry,
                uint32_t end_token)
{
    struct transfer *transfer = transfer_create(sequence, entry, false);
    if (!transfer || update_prompt(tiers, sequence, entry) != KVF_OK ||
        start_op(tiers, transfer, sequence->saved_count, end_token) != KVF_OK) {
        tiers->counts.failed_saves++;
        free(transfer);
        return false;
    }
    STAILQ_INSERT_TAIL(&tiers->moving, transfer, link);
    tiers->transfer_count++;
    return true;
}

void tiers_await_lookups(struct tiers *tiers)
{
    if (!tiers->has_new_lookups) {
        return;
    }
    tiers->has_new_lookups = false;
    uint64_t deadline_ns = clock_now_ns() + LOOKUP_GRACE_NS;
    pthread_mutex_lock(&tiers->lock);
    while (!STAILQ_EMPTY(&tiers->asking) &&
           condition_wait_until(&tiers->changed, &tiers->lock, deadline_ns)) {
    }
    pthread_mutex_unlock(&tiers->lock);
}

// A store in trouble fails every request, so the log hears of it now and then.
static void note_failure(struct tiers *tiers, uint64_t *count, const char *what, kvf_status status)
{
    (*count)++;
    uint64_t now_ns = clock_now_ns();
    if (tiers->complained_ns == 0 || now_ns > tiers->complained_ns + COMPLAINT_GAP_NS) {
        tiers->complained_ns = now_ns;
        LOG_WARNING("a %s failed (%s), so its KV is computed when needed; /metrics counts these",
                    what, kvf_status_name(status));
    }
}

static struct restored end_restore(struct tiers *tiers, const struct transfer *transfer)
{
    if (transfer->lookup_status != KVF_OK && transfer->lookup_status != KVF_MISS) {
        note_failure(tiers, &tiers->counts.failed_lookups, "lookup", transfer->lookup_status);
    }
    const kvf_match *match = &transfer->match;
    if (!transfer->op) {
        return (struct restored){.held_count = match->tokens};
    }
    kvf_status status = kvf_op_poll(transfer->op);
    if (status == KVF_OK) {
        histogram_add(&tiers->counts.restores, clock_now_ns() - transfer->started_ns);
    } else if (status != KVF_CANCELLED) {
        note_failure(tiers, &tiers->counts.failed_loads, "load", status);
    }
    uint32_t end = kvf_op_done_token(transfer->op);
    uint32_t loaded = end - transfer->sequence->planned_count;
    uint32_t peer_count = MIN(match->peer_tokens, loaded);
    return (struct restored){
        .end_token = end,
        .disk_count =
            MIN(match->tokens - match->ram_tokens - match->peer_tokens, loaded - peer_count),
        .peer_count = peer_count,
        .held_count = status == KVF_OK ? end : 0,
    };
}

static void end_transfer(struct tiers *tiers, struct transfer *transfer,
                         struct scheduler *scheduler)
{
    if (transfer->is_restore) {
        scheduler_restored(scheduler, transfer->sequence, end_restore(tiers, transfer));
    } else {
        kvf_status status = kvf_op_poll(transfer->op);
        if (status != KVF_OK) {
            note_failure(tiers, &tiers->counts.failed_saves, "save", status);
        }
        scheduler_saved(scheduler, transfer->sequence, transfer->first_token, status);
    }
    kvf_op_free(transfer->op);
    free(transfer);
    tiers->transfer_count--;
}

static bool is_over(const struct transfer *transfer, const struct scheduler *scheduler)
{
    if (!transfer->op) {
        return true;
    }
    enum sequence_state state = transfer->sequence->state;
    bool keeps_others_waiting = scheduler->is_starved && state != SEQUENCE_RUNNING &&
                                clock_now_ns() > transfer->started_ns + SAVE_PATIENCE_NS;
    if (transfer->is_restore ? state == SEQUENCE_ENDED : keeps_others_waiting) {
        kvf_op_cancel(transfer->op);
    }
    return kvf_op_poll(transfer->op) != KVF_PENDING && kvf_op_released(transfer->op);
}

bool tiers_poll(struct tiers *tiers, struct scheduler *scheduler)
{
    struct transfer_queue polled = STAILQ_HEAD_INITIALIZER(polled);
    STAILQ_CONCAT(&polled, &tiers->moving);
    pthread_mutex_lock(&tiers->lock);
    STAILQ_CONCAT(&polled, &tiers->answered);
    pthread_mutex_unlock(&tiers->lock);
    bool has_news = false;
    for (struct transfer *transfer = STAILQ_FIRST(&polled), *next; transfer; transfer = next) {
        next = STAILQ_NEXT(transfer, link);
        if (is_over(transfer, scheduler)) {
            end_transfer(tiers, transfer, scheduler);
            has_news = true;
        } else {
            STAILQ_INSERT_TAIL(&tiers->moving, transfer, link);
        }
    }
    return has_news;
}

bool tiers_are_busy(const struct tiers *tiers)
{
    return tiers->transfer_count > 0;
}

const struct tiers_counts *tiers_counts(const struct tiers *tiers)
{
    return &tiers->counts;
}

// ---- Opening and closing ----

// The engine keeps every block of a sliding layer, so to the store all layers have full attention.
static kvf_status create_namespace(struct tiers *tiers, const struct tiers_params *params,
                                   const struct model *model)
{
    kvf_layer_spec layers[MAX_MODEL_LAYERS];
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        layers[i] = KVF_INIT(kvf_layer_spec, .head_count = model->config->kv_head_count,
                             .entry_bytes = (uint32_t)model_entry_bytes(model));
    }
    kvf_namespace_params space =
        KVF_INIT(kvf_namespace_params, .name = params->name, .fingerprint = params->fingerprint,
                 .config_json = params->config_json, .dtype = dtype_name(model->kv_dtype),
                 .layers = layers, .layer_count = model->config->layer_count);
    return kvf_namespace_create(&space, &tiers->space);
}

static kvf_status register_pages(struct tiers *tiers, const struct model *model)
{
    kvf_layer_pages *layers = calloc(model->config->layer_count, sizeof *layers);
    TRY(layers ? KVF_OK : FAIL_NO_MEMORY());
    for (uint32_t i = 0; i < model->config->layer_count; i++) {
        layers[i] =
            KVF_INIT(kvf_layer_pages, .layer = i, .head_count = model->config->kv_head_count,
                     .block_count = model->block_count, .block_tokens = model->block_tokens,
                     .part_count = 1);
        layers[i].parts[0] = (kvf_part){
            .base = model->layers[i].pages,
            .extent_bytes = model->block_count * model_page_bytes(model),
            .block_stride = model_page_bytes(model),
            .token_stride = model_entry_bytes(model),
            .head_stride = model->block_tokens * model_entry_bytes(model),
            .entry_bytes = model_entry_bytes(model),
        };
    }
    struct device_facts facts;
    model->ops->describe(model->device, &facts);
    kvf_pages_params params = KVF_INIT(kvf_pages_params, .layers = layers, .memory = facts.memory,
                                       .layer_count = model->config->layer_count);
    kvf_status status = kvf_pages_register(tiers->client, tiers->space, &params, &tiers->pages);
    free(layers);
    return status;
}

static kvf_status start(struct tiers *tiers, const struct tiers_params *params,
                        const struct model *model)
{
    TRY(create_namespace(tiers, params, model));
    kvf_client_params client = KVF_INIT(kvf_client_params, .socket_path = params->socket_path,
                                        .store_flags = params->store_flags,
                                        .flags = params->store_flags ? KVF_CLIENT_EMBED : 0);
    TRY(kvf_client_open(&client, &tiers->client));
    TRY(register_pages(tiers, model));
    TRY(thread_start(&tiers->thread, "kvf-lookups", run_lookups, tiers));
    tiers->has_thread = true;
    return KVF_OK;
}

kvf_status tiers_open(const struct tiers_params *params, const struct model *model,
                      struct tiers **opened)
{
    struct tiers *tiers = malloc(sizeof *tiers);
    TRY(tiers ? KVF_OK : FAIL_NO_MEMORY());
    *tiers = (struct tiers){
        .timeout_ms = params->timeout_ms,
        .moving = STAILQ_HEAD_INITIALIZER(tiers->moving),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .asking = STAILQ_HEAD_INITIALIZER(tiers->asking),
        .answered = STAILQ_HEAD_INITIALIZER(tiers->answered),
    };
    kvf_status status = start(tiers, params, model);
    if (status != KVF_OK) {
        tiers_close(tiers);
        return status;
    }
    *opened = tiers;
    return KVF_OK;
}

void tiers_close(struct tiers *tiers)
{
    if (!tiers) {
        return;
    }
    if (tiers->has_thread) {
        pthread_mutex_lock(&tiers->lock);
        tiers->is_closing = true;
        pthread_cond_broadcast(&tiers->changed);
        pthread_mutex_unlock(&tiers->lock);
        pthread_join(tiers->thread, NULL);
        if (kvf_client_connected(tiers->client) &&
            kvf_client_flush(tiers->client, tiers->timeout_ms) != KVF_OK) {
            LOG_WARNING("the store has not written everything to disk yet: %s", kvf_last_error());
        }
    }
    kvf_pages_free(tiers->pages);
    kvf_client_close(tiers->client);
    kvf_namespace_free(tiers->space);
    free(tiers);
}
