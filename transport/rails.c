#include "transport/rails.h"

#include <string.h>

#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "transport/handshake.h"
#include "transport/manners.h"

enum {
    PROCESSORS_PER_COPIER = 4,
    MAX_DEFAULT_COPIERS = 4,
};

static const struct backend_host host = {set_last_error, log_line};

static kvf_status choose_backend(struct rails *rails, const char *wanted)
{
    static const char *const names[] = {"ucx", "libfabric"};
    struct path problems = {""};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (wanted && strcmp(wanted, names[i]) != 0) {
            continue;
        }
        bool uses_rdma = rails->cards.count > 0 && rails->cards.items[0].kind == CARD_RDMA;
        if (backend_load(names[i], uses_rdma, &rails->backend) == KVF_OK) {
            rails->backend_name = names[i];
            return KVF_OK;
        }
        problems = path_format("%s%s; ", problems.text, kvf_last_error());
    }
    if (problems.text[0] == '\0') {
        return FAIL(KVF_INVALID, "there is no transport '%s': choose ucx or libfabric", wanted);
    }
    return FAIL(KVF_UNSUPPORTED,
                "%speers need UCX or libfabric (libucx-dev, libfabric-dev) when kvferry is built "
                "and where it runs",
                problems.text);
}

static kvf_status open_cards(struct rails *rails, const struct transport_params *params)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < rails->cards.count && status == KVF_OK; i++) {
        const struct card *card = &rails->cards.items[i];
        struct rail_params rail = {
            .host = &host,
            .card = *card,
            .acts_as_rdma = card->kind == CARD_RDMA || params->forces_one_sided,
            .memory = params->memory,
            .memory_bytes = params->memory_bytes,
        };
        TRY(fill_randomly(&rail.secret, sizeof rail.secret));
        struct saved_signals signals;
        signals_save(&signals);
        status = rails->backend->open_rail(&rail, &rails->items[i]);
        signals_restore(&signals);
        if (status != KVF_OK) {
            set_last_error("%s cannot use %s: %s", rails->backend_name, card->name,
                           kvf_last_error());
        }
    }
    return status;
}

// One processor copies far less than memory can carry, so shared memory gets several rails. Those
// of libfabric would gain nothing, since its two ends take turns.
static kvf_status add_copiers(struct rails *rails)
{
    struct cards *cards = &rails->cards;
    if (strcmp(rails->backend_name, "ucx") != 0) {
        cards->count = 1;
    } else if (cards->count == 1) {
        size_t wanted = MIN(machine_processor_count() / PROCESSORS_PER_COPIER, MAX_DEFAULT_COPIERS);
        while (cards->count < wanted) {
            cards->items[cards->count++] = cards->items[0];
        }
    }
    return cards->count == 1
               ? KVF_OK
               : thread_pool_open("kvf-copier", (uint32_t)cards->count, &rails->copiers);
}

kvf_status rails_open(struct rails *rails, const struct transport_params *params,
                      const union socket_address *listening, bool stays_local)
{
    struct cards *cards = &rails->cards;
    if (params->devices) {
        TRY(cards_parse(params->devices, cards));
        if (params->refuses_tcp && cards->items[0].kind == CARD_TCP) {
            return FAIL(KVF_INVALID, "TCP is refused, and %s is not an RDMA card",
                        cards->items[0].name);
        }
    } else if (!stays_local || params->refuses_tcp) {
        cards_find_rdma(cards);
    }
    TRY(choose_backend(rails, params->backend));
    if (params->devices) {
        TRY(cards->items[0].kind == CARD_SHARED_MEMORY ? add_copiers(rails) : KVF_OK);
        return open_cards(rails, params);
    }
    if (cards->count > 0) {
        kvf_status status = open_cards(rails, params);
        if (status == KVF_OK || params->refuses_tcp) {
            return status;
        }
        LOG_WARNING("%s; falling back to TCP", kvf_last_error());
        rails_close(rails);
    }
    if (params->refuses_tcp) {
        return FAIL(KVF_UNSUPPORTED, "TCP is refused, and this machine has no active RDMA card");
    }
    cards->items[0] = stays_local ? (struct card){CARD_TCP, "lo"} : cards_find_tcp(listening);
    cards->count = 1;
    return open_cards(rails, params);
}

void rails_close(struct rails *rails)
{
    thread_pool_close(rails->copiers);
    rails->copiers = NULL;
    for (size_t i = 0; i < rails->cards.count; i++) {
        if (rails->items[i]) {
            rails->backend->close_rail(rails->items[i]);
            rails->items[i] = NULL;
        }
    }
}
