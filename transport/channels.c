// Opens a link's channels, and pairs them with the peer's: the first with the first, and so on.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "transport/bulk.h"
#include "transport/manners.h"

static void on_stirred(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct lane *lane = argument;
    lane->is_due = true;
}

static kvf_status open_lane(struct bulk *bulk, size_t index, struct buffer *offers)
{
    const struct transport *transport = bulk->link->transport;
    struct lane *lane = &bulk->lanes[index];
    struct saved_signals signals;
    signals_save(&signals);
    kvf_status status =
        bulk->backend->open_channel(transport->rails.items[index], &lane->channel, &lane->facts);
    signals_restore(&signals);
    TRY(status);
    const struct channel_contact *contact = &lane->facts.contact;
    bool is_read = bulk->link->is_incoming;
    struct offer offer = {
        .memory_address = is_read ? contact->memory_address : 0,
        .memory_bytes = is_read ? transport->memory_bytes : 0,
        .max_slice_bytes = lane->facts.max_slice_bytes,
        .address_bytes = (uint32_t)contact->address_bytes,
        .key_bytes = is_read ? (uint32_t)contact->key_bytes : 0,
        .card_kind = (uint16_t)transport->rails.cards.items[index].kind,
        .pace = (uint16_t)lane->facts.pace,
        .is_one_sided = lane->facts.is_one_sided,
    };
    BUFFER_PUSH(offers, offer);
    buffer_append(offers, contact->address, offer.address_bytes);
    buffer_append(offers, contact->key, offer.key_bytes);
    return offers->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

kvf_status bulk_open(struct link *link)
{
    const struct rails *rails = &link->transport->rails;
    struct bulk *bulk = calloc(1, sizeof *bulk + rails->cards.count * sizeof *bulk->lanes);
    if (!bulk) {
        return FAIL_NO_MEMORY();
    }
    link->bulk = bulk;
    bulk->link = link;
    bulk->backend = rails->backend;
    bulk->lane_count = rails->cards.count;
    struct buffer offers = {0};
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < bulk->lane_count && status == KVF_OK; i++) {
        status = open_lane(bulk, i, &offers);
    }
    if (status == KVF_OK) {
        link_send_frame(link, FRAME_OFFER, offers.data, offers.size);
    }
    buffer_free(&offers);
    return status;
}

static kvf_status join_lane(struct bulk *bulk, struct lane *lane, const struct offer *offer,
                            const uint8_t *address)
{
    enum card_kind kind = bulk->link->transport->rails.cards.items[0].kind;
    if (offer->card_kind != kind || offer->is_one_sided != lane->facts.is_one_sided) {
        return FAIL(KVF_UNSUPPORTED,
                    "the peer's lane is %s%s, and this node's %s%s: give both the same kind of "
                    "devices",
                    offer->is_one_sided ? "one-sided " : "", card_kind_name(offer->card_kind),
                    lane->facts.is_one_sided ? "one-sided " : "", card_kind_name(kind));
    }
    bool needs_key = offer->is_one_sided && !bulk->link->is_incoming;
    if (offer->address_bytes == 0 || offer->max_slice_bytes == 0 ||
        (needs_key && offer->key_bytes == 0)) {
        return FAIL(KVF_INVALID, "an offer of a lane is incomplete");
    }
    bulk->peer_memory_bytes = offer->memory_bytes;
    bulk->peer_polls |= offer->pace == PACE_POLLS;
    lane->facts.max_slice_bytes = MIN(lane->facts.max_slice_bytes, offer->max_slice_bytes);
    struct channel_contact peer = {address, offer->address_bytes, address + offer->address_bytes,
                                   needs_key ? offer->key_bytes : 0, offer->memory_address};
    TRY(bulk->backend->join(lane->channel, &peer));
    if (lane->facts.pace != PACE_WAKES) {
        return KVF_OK;
    }
    // Once for each wait, so that a link that is not up yet does not keep the loop spinning.
    lane->stirred =
        event_new(bulk->link->transport->events, lane->facts.wait_fd, EV_READ, on_stirred, lane);
    lane->is_due = true;
    return lane->stirred ? KVF_OK : FAIL_NO_MEMORY();
}

static void close_lanes_from(struct bulk *bulk, size_t first)
{
    while (bulk->lane_count > first) {
        struct lane *lane = &bulk->lanes[--bulk->lane_count];
        if (lane->stirred) {
            event_free(lane->stirred);
        }
        if (lane->channel) {
            bulk->backend->close_channel(lane->channel);
        }
    }
}

kvf_status bulk_join(struct bulk *bulk, const uint8_t *offers, size_t size_bytes)
{
    size_t count = 0;
    do {
        struct offer offer = {0};
        memcpy(&offer, offers, MIN(size_bytes, sizeof offer));
        uint64_t offer_bytes = sizeof offer + (uint64_t)offer.address_bytes + offer.key_bytes;
        if (offer_bytes > size_bytes) {
            return FAIL(KVF_INVALID, "an offer of a lane is cut short");
        }
        TRY(join_lane(bulk, &bulk->lanes[count++], &offer, offers + sizeof offer));
        offers += offer_bytes;
        size_bytes -= offer_bytes;
    } while (size_bytes > 0 && count < bulk->lane_count);
    close_lanes_from(bulk, count);
    return KVF_OK;
}

void bulk_settle(struct bulk *bulk, char *text, size_t text_bytes)
{
    const struct rails *rails = &bulk->link->transport->rails;
    enum card_kind kind = rails->cards.items[0].kind;
    snprintf(text, text_bytes, "%s %s", rails->backend_name, card_kind_name(kind));
    for (size_t i = 0; i < bulk->lane_count; i++) {
        if (bulk->backend->settle) {
            bulk->backend->settle(bulk->lanes[i].channel);
        }
        size_t length = strlen(text);
        if (kind != CARD_SHARED_MEMORY) {
            snprintf(text + length, text_bytes - length, "%c%s", i == 0 ? '/' : ',',
                     rails->cards.items[i].name);
        }
    }
}

void bulk_close(struct bulk *bulk)
{
    if (bulk) {
        close_lanes_from(bulk, 0);
        free(bulk);
    }
}
