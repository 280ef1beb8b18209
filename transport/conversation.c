// The reading side of a link's TCP connection: the handshake, and then frames. See protocol.h.
#include <errno.h>
#include <string.h>

#include <xxhash.h>

#include "base/log.h"
#include "base/status.h"
#include "transport/bulk.h"

enum {
    RECEIVE_BYTES = 64 << 10,
    KEPT_INPUT_BYTES = 4 * RECEIVE_BYTES,
};

static uint64_t hash_text(const char *text)
{
    return XXH3_64bits(text, strlen(text));
}

// A peer that is set up wrongly calls again and again, so each reason is logged once for it.
static void log_refusal(const struct link *link)
{
    struct transport *transport = link->transport;
    uint64_t name_hash = hash_text(link->name.text);
    uint64_t reason_hash = hash_text(kvf_last_error());
    for (size_t i = 0; i < REMEMBERED_REFUSALS; i++) {
        if (transport->refusals[i].name_hash == name_hash &&
            transport->refusals[i].reason_hash == reason_hash) {
            return;
        }
    }
    size_t place = transport->refusal_count++ % REMEMBERED_REFUSALS;
    transport->refusals[place].name_hash = name_hash;
    transport->refusals[place].reason_hash = reason_hash;
    LOG_WARNING("no link %s %s: %s", link->is_incoming ? "from" : "to", link->name.text,
                kvf_last_error());
}

static void forget_refusals(const struct link *link)
{
    uint64_t name_hash = hash_text(link->name.text);
    for (size_t i = 0; i < REMEMBERED_REFUSALS; i++) {
        if (link->transport->refusals[i].name_hash == name_hash) {
            link->transport->refusals[i].name_hash = 0;
        }
    }
}

// For every handshake, so that a rotation needs no restart.
static void read_keys_anew(struct transport *transport)
{
    bool is_bad = transport->key_file && keys_read(transport->key_file, &transport->keys) != KVF_OK;
    if (is_bad && !transport->key_file_is_bad) {
        LOG_WARNING("%s; keeping the keys that it held before", kvf_last_error());
    }
    transport->key_file_is_bad = is_bad;
}

kvf_status conversation_begin(struct link *link)
{
    struct handshake *handshake = &link->handshake;
    handshake->is_caller = !link->is_incoming;
    handshake->ours = link->transport->hello;
    TRY(fill_randomly(handshake->ours.nonce, sizeof handshake->ours.nonce));
    if (handshake->is_caller) {
        link_write(link, &handshake->ours, sizeof handshake->ours);
    }
    link->stage = LINK_AWAITS_HELLO;
    return KVF_OK;
}

static kvf_status send_proof(struct link *link)
{
    struct proof proof;
    TRY(handshake_prove(&link->handshake, &link->transport->keys, &proof));
    link_write(link, &proof, sizeof proof);
    return KVF_OK;
}

static kvf_status take_hello(struct link *link)
{
    memcpy(&link->handshake.theirs, link->input.data, sizeof link->handshake.theirs);
    TRY(handshake_check_hello(&link->handshake));
    read_keys_anew(link->transport);
    link->stage = LINK_AWAITS_PROOF;
    if (!link->is_incoming) {
        return send_proof(link);
    }
    link_write(link, &link->handshake.ours, sizeof link->handshake.ours);
    return KVF_OK;
}

// The callee proves nothing to a stranger, who could otherwise try keys at leisure.
static kvf_status take_proof(struct link *link)
{
    struct handshake *handshake = &link->handshake;
    memcpy(&handshake->their_proof, link->input.data, sizeof handshake->their_proof);
    kvf_status status = handshake_check_proof(handshake, &link->transport->keys);
    if (link->is_incoming && status == KVF_OK) {
        status = send_proof(link);
    } else if (link->is_incoming) {
        link_write(link, &(struct proof){0}, sizeof(struct proof));
    }
    TRY(status);
    TRY(handshake_agree(handshake, &link->version));
    if (handshake->theirs.node_id == handshake->ours.node_id) {
        link->stage = LINK_AWAITS_READY;
        link_send_frame(link, FRAME_READY, NULL, 0);
        return KVF_OK;
    }
    link->stage = LINK_AWAITS_OFFER;
    return bulk_open(link);
}

static kvf_status come_up(struct link *link)
{
    struct notice *notice =
        notice_new(TRANSPORT_LINK_UP, link->id, TRANSPORT_ADDRESS_BYTES + REASON_BYTES);
    if (!notice) {
        return FAIL_NO_MEMORY();
    }
    char *address = memcpy(notice->room, link->handshake.theirs.address, TRANSPORT_ADDRESS_BYTES);
    notice->event.address = address;
    notice->event.text = "this node";
    if (link->bulk) {
        bulk_settle(link->bulk, address + TRANSPORT_ADDRESS_BYTES, REASON_BYTES);
        notice->event.text = address + TRANSPORT_ADDRESS_BYTES;
    }
    notice->event.is_incoming = link->is_incoming;
    notice->event.version = link->version;
    notice->event.node_id = link->handshake.theirs.node_id;
    link->stage = LINK_UP;
    event_del(link->too_late);
    forget_refusals(link);
    pthread_mutex_lock(&link->transport->lock);
    link->takes_messages = true;
    pthread_mutex_unlock(&link->transport->lock);
    notice_post(link->transport, notice);
    return KVF_OK;
}

static kvf_status take_frame(struct link *link, struct link_frame frame, const uint8_t *body)
{
    if (frame.type == FRAME_REFUSAL) {
        return FAIL(KVF_CANCELLED, "the peer says: %.*s", (int)MIN(frame.body_bytes, REASON_BYTES),
                    (const char *)body);
    }
    if (frame.type == FRAME_OFFER && link->stage == LINK_AWAITS_OFFER) {
        TRY(bulk_join(link->bulk, body, frame.body_bytes));
        link->stage = LINK_AWAITS_READY;
        link_send_frame(link, FRAME_READY, NULL, 0);
        return KVF_OK;
    }
    if (frame.type == FRAME_READY && link->stage == LINK_AWAITS_READY) {
        return come_up(link);
    }
    if (frame.type == FRAME_MESSAGE && link->stage == LINK_UP) {
        return notice_post_message(link, body, frame.body_bytes);
    }
    if (link->bulk && link->stage == LINK_UP) {
        return bulk_take_frame(link->bulk, frame, body);
    }
    return FAIL(KVF_INVALID, "a frame of type %u is out of place", frame.type);
}

static kvf_status take_frames(struct link *link)
{
    size_t position = 0;
    struct link_frame frame;
    while (link->input.size - position >= sizeof frame) {
        const uint8_t *start = (const uint8_t *)link->input.data + position;
        memcpy(&frame, start, sizeof frame);
        if (frame.body_bytes >
            (frame.type == FRAME_MESSAGE ? TRANSPORT_MAX_MESSAGE_BYTES : MAX_CONTROL_FRAME_BYTES)) {
            return FAIL(KVF_INVALID, "a frame of %u bytes is too long", frame.body_bytes);
        }
        if (link->input.size - position - sizeof frame < frame.body_bytes) {
            break;
        }
        TRY(take_frame(link, frame, start + sizeof frame));
        position += sizeof frame + frame.body_bytes;
    }
    buffer_drop_front(&link->input, position);
    if (link->input.size == 0 && link->input.capacity > KEPT_INPUT_BYTES) {
        buffer_free(&link->input);
    }
    return KVF_OK;
}

static kvf_status receive(struct link *link, size_t most_bytes)
{
    void *room = buffer_extend(&link->input, most_bytes);
    if (!room) {
        return FAIL_NO_MEMORY();
    }
    ssize_t received = recv(link->fd, room, most_bytes, 0);
    link->input.size -= most_bytes - (size_t)MAX(received, 0);
    if (received == 0) {
        return FAIL(KVF_UNAVAILABLE, "the peer closed the connection");
    }
    if (received < 0 && errno != EAGAIN && errno != EINTR) {
        return FAIL(KVF_UNAVAILABLE, "the connection broke: %s", error_text(errno));
    }
    return KVF_OK;
}

kvf_status conversation_continue(struct link *link)
{
    kvf_status status = KVF_OK;
    if (link->stage > LINK_AWAITS_PROOF) {
        TRY(receive(link, MAX(RECEIVE_BYTES, link->input.capacity - link->input.size)));
        status = take_frames(link);
    } else {
        // Of a stranger we take no byte more than the next step needs.
        bool awaits_hello = link->stage == LINK_AWAITS_HELLO;
        size_t needed_bytes = awaits_hello ? sizeof(struct hello) : sizeof(struct proof);
        TRY(receive(link, needed_bytes - link->input.size));
        if (link->input.size < needed_bytes) {
            return KVF_OK;
        }
        status = awaits_hello ? take_hello(link) : take_proof(link);
        buffer_clear(&link->input);
    }
    if (status != KVF_OK) {
        link_check(link, status);
        if (link->stage > LINK_AWAITS_PROOF && status != KVF_CANCELLED) {
            link_send_frame(link, FRAME_REFUSAL, kvf_last_error(), strlen(kvf_last_error()));
        }
        log_refusal(link);
    }
    return status;
}
