// The queue of events from the transport's thread to its owner.
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"
#include "transport/state.h"

#define MAX_UNDELIVERED_BYTES (256 * MIB)

static uint64_t cost_in_bytes(const struct notice *notice)
{
    return sizeof *notice + notice->event.message_bytes;
}

struct notice *notice_new(enum transport_event_kind kind, link_id link, size_t room_bytes)
{
    struct notice *notice = malloc(sizeof *notice + room_bytes);
    if (notice) {
        notice->event = (struct transport_event){.kind = kind, .link = link, .text = ""};
    }
    return notice;
}

void notice_post(struct transport *transport, struct notice *notice)
{
    pthread_mutex_lock(&transport->lock);
    STAILQ_INSERT_TAIL(&transport->notices, notice, entry);
    transport->undelivered_bytes += cost_in_bytes(notice);
    pthread_mutex_unlock(&transport->lock);
    wakeup_send(transport->owner_wakeup_fd);
}

kvf_status notice_post_message(struct link *link, const void *message, size_t message_bytes)
{
    struct transport *transport = link->transport;
    pthread_mutex_lock(&transport->lock);
    bool has_room = transport->undelivered_bytes < MAX_UNDELIVERED_BYTES;
    pthread_mutex_unlock(&transport->lock);
    if (!has_room) {
        return FAIL(KVF_BUSY, "this node is %s of messages behind",
                    format_size(MAX_UNDELIVERED_BYTES).text);
    }
    struct notice *notice = notice_new(TRANSPORT_MESSAGE, link->id, message_bytes);
    if (!notice) {
        return FAIL_NO_MEMORY();
    }
    notice->event.message = memcpy(notice->room, message, message_bytes);
    notice->event.message_bytes = message_bytes;
    notice_post(transport, notice);
    return KVF_OK;
}

void read_end(struct transport *transport, struct read *read, kvf_status status)
{
    read->ended->event.status = status;
    notice_post(transport, read->ended);
    free(read);
}

bool transport_next_event(struct transport *transport, struct transport_event *event)
{
    free(transport->delivered);
    pthread_mutex_lock(&transport->lock);
    struct notice *notice = STAILQ_FIRST(&transport->notices);
    if (notice) {
        STAILQ_REMOVE_HEAD(&transport->notices, entry);
        transport->undelivered_bytes -= cost_in_bytes(notice);
        *event = notice->event;
    }
    pthread_mutex_unlock(&transport->lock);
    transport->delivered = notice;
    return notice != NULL;
}
