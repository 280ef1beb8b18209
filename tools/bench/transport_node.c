#include "tools/bench/transport_node.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "tools/bench/bench.h"

#define READ_BYTES (32 * MIB)

enum {
    READS_IN_FLIGHT = 4,
    MAX_PIECES = 1024,
    PATIENCE_SECONDS = 30,
    NO_STORES_VERSION = UINT16_MAX, // so that a store and a benchmark refuse each other
};

kvf_status bench_node_open(struct bench_node *node)
{
    node->params.lowest_version = NO_STORES_VERSION;
    node->params.highest_version = NO_STORES_VERSION;
    node->params.wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (node->params.wakeup_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make an eventfd: %s", error_text(errno));
    }
    return transport_open(&node->params, &node->transport);
}

void bench_node_close(struct bench_node *node)
{
    transport_close(node->transport);
    close_fd(&node->params.wakeup_fd);
}

void bench_node_serve(struct bench_node *node, int stop_fd)
{
    struct pollfd waits[] = {{stop_fd, POLLIN, 0}, {node->params.wakeup_fd, POLLIN, 0}};
    while (waits[0].revents == 0) {
        poll(waits, COUNT_OF(waits), -1);
        wakeup_clear(node->params.wakeup_fd);
        struct transport_event event;
        while (transport_next_event(node->transport, &event)) {
            if (event.kind == TRANSPORT_MESSAGE) {
                transport_send(node->transport, event.link, event.message, event.message_bytes);
            }
        }
    }
}

// A read that fails is followed by its link's end, which says why.
static kvf_status await(struct bench_node *node, enum transport_event_kind kind,
                        struct transport_event *event)
{
    do {
        while (!transport_next_event(node->transport, event)) {
            struct pollfd wait = {node->params.wakeup_fd, POLLIN, 0};
            if (poll(&wait, 1, PATIENCE_SECONDS * 1000) == 0) {
                return FAIL(KVF_TIMEOUT, "nothing came over %s for %d s", node->lane.text,
                            PATIENCE_SECONDS);
            }
            wakeup_clear(node->params.wakeup_fd);
        }
        if (event->kind == TRANSPORT_LINK_DOWN) {
            return FAIL(KVF_UNAVAILABLE, "the link to the peer is down: %s", event->text);
        }
        if (event->status == KVF_INVALID) {
            return FAIL(KVF_INVALID, "the peer has less memory: give both the same --size");
        }
    } while (event->kind != kind || event->status != KVF_OK);
    return KVF_OK;
}

kvf_status bench_node_connect(struct bench_node *node, const char *address)
{
    node->link = transport_connect(node->transport, address);
    struct transport_event up;
    TRY(node->link ? await(node, TRANSPORT_LINK_UP, &up) : FAIL_NO_MEMORY());
    node->lane = path_format("%s", up.text);
    return KVF_OK;
}

kvf_status bench_node_read(struct bench_node *node, struct read_shape shape, double *seconds)
{
    struct transport_piece pieces[MAX_PIECES];
    uint64_t piece_count = MIN(READ_BYTES / shape.piece_bytes, MAX_PIECES);
    uint64_t read_count = node->params.memory_bytes / (piece_count * shape.piece_bytes);
    uint64_t start_ns = clock_now_ns();
    for (uint64_t started = 0, ended = 0; ended < read_count; ended++) {
        for (; started < MIN(ended + READS_IN_FLIGHT, read_count); started++) {
            for (uint64_t i = 0; i < piece_count; i++) {
                uint64_t place = shape.reuses_buffer ? 0 : (started + 1) * piece_count - 1 - i;
                uint64_t offset = place * shape.piece_bytes;
                pieces[i] = (struct transport_piece){offset, offset, shape.piece_bytes};
            }
            TRY(transport_read(node->transport, node->link, pieces, piece_count, started));
        }
        struct transport_event event;
        TRY(await(node, TRANSPORT_READ_ENDED, &event));
    }
    *seconds = seconds_since(start_ns);
    return KVF_OK;
}

kvf_status bench_node_echo(struct bench_node *node, double *seconds)
{
    static const uint8_t message[256];
    uint64_t start_ns = clock_now_ns();
    transport_send(node->transport, node->link, message, sizeof message);
    struct transport_event event;
    TRY(await(node, TRANSPORT_MESSAGE, &event));
    *seconds = seconds_since(start_ns);
    return KVF_OK;
}
