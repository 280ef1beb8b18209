// The owner's calls.
#include "transport/transport.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "transport/state.h"

static kvf_status listen_on(struct transport *transport, const char *name,
                            union socket_address *address)
{
    struct resolved resolved;
    TRY(address_resolve(name, true, &resolved));
    *address = resolved.items[0];
    if (!transport->key_file && !address_is_loopback(address)) {
        return FAIL(KVF_INVALID,
                    "listening on %s, beyond loopback, needs a cluster key: give --key-file", name);
    }
    return address_listen(name, address, &transport->listener_fd);
}

// No peer can call a wildcard, so the machine's name stands for it.
static kvf_status name_self(struct transport *transport, const char *own_address,
                            const union socket_address *listening)
{
    struct address_text host = address_host(listening);
    uint16_t port = 0;
    if (own_address) {
        TRY(address_split(own_address, &host, &port));
    } else if (transport->listener_fd < 0) {
        return KVF_OK;
    } else if (address_is_wildcard(listening)) {
        gethostname(host.text, sizeof host.text - 1);
    }
    struct address_text own = address_join(host.text, port ? port : address_port(listening));
    snprintf(transport->hello.address, sizeof transport->hello.address, "%s", own.text);
    return KVF_OK;
}

static kvf_status set_up(struct transport *transport, const struct transport_params *params)
{
    if (params->key_file) {
        TRY(keys_read(params->key_file, &transport->keys));
        transport->key_file = strdup(params->key_file);
        TRY(transport->key_file ? KVF_OK : FAIL_NO_MEMORY());
    }
    union socket_address listening = {.v4.sin_family = AF_INET};
    if (params->listen_address) {
        TRY(listen_on(transport, params->listen_address, &listening));
    }
    TRY(name_self(transport, params->own_address, &listening));
    bool stays_local =
        !params->key_file || (address_is_loopback(&listening) && !params->own_address);
    TRY(rails_open(&transport->rails, params, &listening, stays_local));

    struct hello *hello = &transport->hello;
    snprintf(hello->backend, sizeof hello->backend, "%s", transport->rails.backend_name);
    while (hello->node_id == 0) {
        TRY(fill_randomly(&hello->node_id, sizeof hello->node_id));
    }
    transport->wakeup_fd = private_fd(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (transport->wakeup_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make an eventfd: %s", error_text(errno));
    }
    return loop_start(transport);
}

kvf_status transport_open(const struct transport_params *params, struct transport **transport)
{
    ASSERT(params->memory && params->lowest_version <= params->highest_version);
    struct transport *opened = malloc(sizeof *opened);
    if (!opened) {
        return FAIL_NO_MEMORY();
    }
    *opened = (struct transport){
        .hello = {.magic = HELLO_MAGIC,
                  .frames = {FRAMES_VERSION, FRAMES_VERSION},
                  .messages = {params->lowest_version, params->highest_version},
                  .has_key = params->key_file != NULL},
        .memory = params->memory,
        .memory_bytes = params->memory_bytes,
        .owner_wakeup_fd = params->wakeup_fd,
        .wakeup_fd = -1,
        .listener_fd = -1,
    };
    pthread_mutex_init(&opened->lock, NULL);
    STAILQ_INIT(&opened->notices);
    TAILQ_INIT(&opened->tended);
    kvf_status status = set_up(opened, params);
    if (status != KVF_OK) {
        transport_close(opened);
        return status;
    }
    *transport = opened;
    return KVF_OK;
}

void transport_close(struct transport *transport)
{
    if (!transport) {
        return;
    }
    loop_stop(transport);
    rails_close(&transport->rails);
    struct transport_event unwanted;
    while (transport_next_event(transport, &unwanted)) {
    }
    close_fd(&transport->listener_fd);
    close_fd(&transport->wakeup_fd);
    pthread_mutex_destroy(&transport->lock);
    explicit_bzero(&transport->keys, sizeof transport->keys);
    free(transport->key_file);
    free(transport);
}

uint64_t transport_node_id(const struct transport *transport)
{
    return transport->hello.node_id;
}

const char *transport_address(const struct transport *transport)
{
    return transport->hello.address;
}

link_id transport_connect(struct transport *transport, const char *address)
{
    return link_add(transport, address, -1);
}

// With the lock. NULL if it is down.
static struct link *find_link(struct transport *transport, link_id id)
{
    struct link *link = LIST_FIRST(&transport->known);
    while (link && link->id != id) {
        link = LIST_NEXT(link, known_entry);
    }
    return link;
}

static void doom(struct link *link, const char *reason)
{
    if (link && !link->doom) {
        link->doom = reason;
        wakeup_send(link->transport->wakeup_fd);
    }
}

void transport_send(struct transport *transport, link_id id, const void *message,
                    size_t message_bytes)
{
    pthread_mutex_lock(&transport->lock);
    struct link *link = find_link(transport, id);
    if (message_bytes > TRANSPORT_MAX_MESSAGE_BYTES) {
        doom(link, "a message was too long to send");
    } else if (link && link->takes_messages) {
        struct link_frame frame = {(uint32_t)message_bytes, FRAME_MESSAGE};
        link_write_locked(link, &frame, sizeof frame, message, message_bytes);
    } else {
        doom(link, "a message was sent before the link was up");
    }
    pthread_mutex_unlock(&transport->lock);
}

// Leaves out empty pieces, and joins those that are neighbours on both sides.
static void copy_pieces(struct read *read, const struct transport_piece *pieces, size_t count)
{
    struct transport_piece *last = NULL;
    for (const struct transport_piece *piece = pieces; piece < pieces + count; piece++) {
        if (last && last->local_offset + last->size_bytes == piece->local_offset &&
            piece->remote_offset >= last->remote_offset &&
            piece->remote_offset - last->remote_offset == last->size_bytes) {
            last->size_bytes += piece->size_bytes;
        } else if (piece->size_bytes > 0) {
            last = &read->pieces[read->piece_count++];
            *last = *piece;
        }
    }
}

kvf_status transport_read(struct transport *transport, link_id id,
                          const struct transport_piece *pieces, size_t piece_count, uint64_t tag)
{
    for (size_t i = 0; i < piece_count; i++) {
        if (!lies_within(pieces[i].local_offset, pieces[i].size_bytes, transport->memory_bytes)) {
            return FAIL(KVF_INVALID, "piece %zu of a read would land outside our memory", i);
        }
    }
    struct read *read = calloc(1, sizeof *read + piece_count * sizeof *pieces);
    struct notice *ended = read ? notice_new(TRANSPORT_READ_ENDED, id, 0) : NULL;
    if (!ended) {
        free(read);
        return FAIL_NO_MEMORY();
    }
    ended->event.tag = tag;
    read->ended = ended;
    if (piece_count > 0) {
        copy_pieces(read, pieces, piece_count);
    }
    pthread_mutex_lock(&transport->lock);
    struct link *link = find_link(transport, id);
    if (link) {
        STAILQ_INSERT_TAIL(&link->submitted, read, entry);
    }
    pthread_mutex_unlock(&transport->lock);
    if (link) {
        wakeup_send(transport->wakeup_fd);
    } else {
        read_end(transport, read, KVF_UNAVAILABLE);
    }
    return KVF_OK;
}

void transport_drop(struct transport *transport, link_id id)
{
    pthread_mutex_lock(&transport->lock);
    doom(find_link(transport, id), "this node dropped the link");
    pthread_mutex_unlock(&transport->lock);
}
