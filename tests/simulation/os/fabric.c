// What lies between two stores: a back end that reads the other's pool as an RDMA card would, and
// the loss and repetition of whole messages, which TCP alone would never show them.
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/status.h"
#include "tests/simulation/os/descriptors.h"
#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/network.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "transport/backend.h"
#include "transport/transport.h"

struct rail {
    const struct process *process;
    const uint8_t *memory;
};

// Never freed, so the other end can always look at it.
struct channel {
    const struct channel *self; // its address and its key
    const struct channel *other;
    struct rail rail;
    bool is_closed;
    int fd;
    uint64_t started_count;
    uint64_t ended_count;
    struct {
        struct slice *slice;
        uint64_t due_ns;
    } reads[MAX_SLICES];
};

static kvf_status open_rail(const struct rail_params *params, struct rail **rail)
{
    *rail = own_memory(sizeof **rail);
    **rail = (struct rail){this_process(), params->memory};
    return KVF_OK;
}

static void close_rail(struct rail *rail)
{
    real_free(rail);
}

static kvf_status open_channel(struct rail *rail, struct channel **opened,
                               struct channel_facts *facts)
{
    struct channel *channel = *opened = own_memory(sizeof *channel);
    *channel = (struct channel){.self = channel, .rail = *rail, .fd = descriptor_open()};
    *facts = (struct channel_facts){
        .contact = {&channel->self, sizeof(void *), &channel->self, sizeof(void *), 0},
        .pace = PACE_WAKES,
        .wait_fd = channel->fd,
        .is_one_sided = true,
        .max_slice_bytes = draw_scaled(8 * KIB, 128 * KIB),
        .window_bytes = draw_scaled(32 * KIB, MIB),
    };
    return KVF_OK;
}

static kvf_status join(struct channel *channel, const struct channel_contact *peer)
{
    memcpy(&channel->other, peer->address, sizeof(void *));
    return KVF_OK;
}

static uint64_t next_due_ns(const struct channel *channel)
{
    return channel->ended_count < channel->started_count
               ? channel->reads[channel->ended_count % MAX_SLICES].due_ns
               : NO_DEADLINE;
}

static kvf_status start_read(struct channel *channel, struct slice *slice)
{
    size_t place = channel->started_count++ % MAX_SLICES;
    channel->reads[place].slice = slice;
    channel->reads[place].due_ns =
        network_arrival_ns(channel->other->rail.process->machine, this_process()->machine) +
        (fault_strikes(FAULT_BULK_STALL) ? draw_scaled(10 * NS_PER_MS, 20 * NS_PER_SECOND) : 0);
    descriptor_set_times(descriptor_of(channel->fd), next_due_ns(channel), NO_DEADLINE);
    return KVF_OK;
}

// A slice gets what the peer's memory holds when it ends, however late that is.
static kvf_status progress(struct channel *channel)
{
    const struct channel *other = channel->other;
    while (next_due_ns(channel) <= now_ns) {
        struct slice *slice = channel->reads[channel->ended_count++ % MAX_SLICES].slice;
        if (other->is_closed || other->rail.process->has_ended || fault_strikes(FAULT_BULK_READ)) {
            return FAIL(KVF_UNAVAILABLE, "the read failed");
        }
        memcpy(slice->local, other->rail.memory + slice->remote_offset, slice->size_bytes);
        if (fault_strikes(FAULT_BULK_DAMAGE)) {
            slice->local[draw_scaled(1, slice->size_bytes) - 1] ^= (uint8_t)(1U << draw_below(8));
        }
        slice->is_done = true;
    }
    descriptor_set_times(descriptor_of(channel->fd), next_due_ns(channel), NO_DEADLINE);
    return KVF_OK;
}

static void close_channel(struct channel *channel)
{
    channel->is_closed = true;
    close(channel->fd);
}

REPLACE(kvf_status, backend_load, const char *name, bool uses_rdma, const struct backend **backend)
{
    static const struct backend simulated = {
        .open_rail = open_rail,
        .close_rail = close_rail,
        .open_channel = open_channel,
        .join = join,
        .read = start_read,
        .progress = progress,
        .close_channel = close_channel,
    };
    *backend = &simulated;
    return KVF_OK;
}

REPLACE(void, transport_send, struct transport *transport, link_id link, const void *message,
        size_t message_bytes)
{
    if (!fault_strikes(FAULT_LOST_MESSAGE)) {
        real_transport_send(transport, link, message, message_bytes);
    }
    if (fault_strikes(FAULT_REPEATED_MESSAGE)) {
        real_transport_send(transport, link, message, message_bytes);
    }
}
