// Cuts reads into slices for whichever lane has room, and serves the peer's.
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "transport/bulk.h"

// A callee that polls does so for this long after it was asked, so a frozen reader costs little.
#define POLL_NS (50 * NS_PER_MS)

// A lane that has just moved is polled for this long. Waking it for every slice costs a fifth of
// the speed.
#define AWAKE_NS (NS_PER_MS / 2)

// Copiers work for this long before the transport's thread looks at its other business.
#define COPY_NS (NS_PER_MS / 2)

static bool may_read(const struct link *link, const struct read *read)
{
    if (!link->bulk || link->is_incoming) {
        return false;
    }
    for (size_t i = 0; i < read->piece_count; i++) {
        if (!lies_within(read->pieces[i].remote_offset, read->pieces[i].size_bytes,
                         link->bulk->peer_memory_bytes)) {
            return false;
        }
    }
    return true;
}

static void end(struct link *link, struct read *read, kvf_status status)
{
    STAILQ_REMOVE(&link->reads, read, read, entry);
    read_end(link->transport, read, status);
}

// The oldest read that has not begun. Those that need no slice end here.
static struct read *next_read(struct link *link)
{
    for (struct read *read = STAILQ_FIRST(&link->reads), *next = NULL; read; read = next) {
        next = STAILQ_NEXT(read, entry);
        if (read->next_piece > 0) {
            continue;
        }
        if (!may_read(link, read)) {
            end(link, read, KVF_INVALID);
        } else if (read->piece_count == 0) {
            end(link, read, KVF_OK);
        } else {
            return read;
        }
    }
    return NULL;
}

static kvf_status start_slice(struct bulk *bulk, struct lane *lane, struct buffer *wants)
{
    if (lane->started_count - lane->retired_count == MAX_SLICES ||
        lane->bytes_in_flight >= lane->facts.window_bytes) {
        return KVF_BUSY;
    }
    struct read *read = bulk->dealing;
    struct transport_piece *piece = &read->pieces[read->next_piece];
    struct slice *slice = &lane->slices[lane->started_count % MAX_SLICES];
    *slice = (struct slice){
        .local = bulk->link->transport->memory + piece->local_offset,
        .remote_offset = piece->remote_offset,
        .size_bytes = MIN(piece->size_bytes, lane->facts.max_slice_bytes),
        .number = lane->started_count,
    };
    lane->is_due = true;
    TRY(bulk->backend->read(lane->channel, slice));
    if (!lane->facts.is_one_sided) {
        struct want want = {(uint64_t)(lane - bulk->lanes), slice->number, slice->remote_offset,
                            slice->size_bytes};
        BUFFER_PUSH(wants, want);
    }
    lane->reads[lane->started_count++ % MAX_SLICES] = read;
    lane->bytes_in_flight += slice->size_bytes;
    read->slices_in_flight++;
    piece->local_offset += slice->size_bytes;
    piece->remote_offset += slice->size_bytes;
    piece->size_bytes -= slice->size_bytes;
    if (piece->size_bytes == 0 && ++read->next_piece == read->piece_count) {
        bulk->dealing = next_read(bulk->link);
    }
    return wants->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

// Each request wakes the peer, so one asks for at least half a window.
static bool is_worth_dealing(const struct bulk *bulk)
{
    for (const struct lane *lane = bulk->lanes; lane < bulk->lanes + bulk->lane_count; lane++) {
        if (lane->facts.is_one_sided ||
            (lane->started_count - lane->retired_count <= MAX_SLICES / 2 &&
             lane->bytes_in_flight <= lane->facts.window_bytes / 2)) {
            return true;
        }
    }
    return false;
}

static kvf_status deal(struct bulk *bulk)
{
    if (!bulk->dealing) {
        bulk->dealing = next_read(bulk->link);
    }
    struct buffer wants = {0};
    kvf_status status = KVF_OK;
    for (size_t full = 0; bulk->dealing && full < bulk->lane_count && status == KVF_OK;) {
        status = start_slice(bulk, &bulk->lanes[bulk->next_lane++ % bulk->lane_count], &wants);
        full = status == KVF_BUSY ? full + 1 : 0;
        status = status == KVF_BUSY ? KVF_OK : status;
    }
    if (wants.size > 0) {
        link_send_frame(bulk->link, FRAME_WANT, wants.data, wants.size);
    }
    buffer_free(&wants);
    return status;
}

// True if that made room.
static bool retire(struct bulk *bulk, struct lane *lane)
{
    uint64_t first = lane->retired_count;
    while (lane->retired_count < lane->started_count &&
           lane->slices[lane->retired_count % MAX_SLICES].is_done) {
        size_t place = lane->retired_count++ % MAX_SLICES;
        lane->bytes_in_flight -= lane->slices[place].size_bytes;
        struct read *read = lane->reads[place];
        if (--read->slices_in_flight == 0 && read->next_piece == read->piece_count) {
            end(bulk->link, read, KVF_OK);
        }
    }
    return lane->retired_count > first;
}

struct round {
    struct bulk *bulk;
    uint64_t until_ns;
};

static void progress_lane(const void *job, uint32_t index, uint32_t thread)
{
    (void)thread;
    const struct round *round = job;
    struct lane *lane = &round->bulk->lanes[index];
    if (!lane->is_due) {
        return;
    }
    do {
        lane->progress = round->bulk->backend->progress(lane->channel);
    } while (lane->progress == KVF_PENDING && clock_now_ns() < round->until_ns);
    if (lane->progress != KVF_OK && lane->progress != KVF_PENDING) {
        snprintf(lane->problem, sizeof lane->problem, "%s", kvf_last_error());
    }
}

static void progress_lanes(struct bulk *bulk, bool is_reading)
{
    struct thread_pool *copiers = bulk->link->transport->rails.copiers;
    if (copiers && is_reading) {
        struct round round = {bulk, clock_now_ns() + COPY_NS};
        thread_pool_run(copiers, progress_lane, &round, (uint32_t)bulk->lane_count);
        return;
    }
    for (uint32_t i = 0; i < bulk->lane_count; i++) {
        progress_lane(&(struct round){bulk, 0}, i, 0);
    }
}

// KVF_PENDING if something has moved, or may move without a wait.
static kvf_status note_progress(struct bulk *bulk, struct lane *lane)
{
    if (!lane->is_due) {
        return KVF_OK;
    }
    kvf_status status = lane->progress;
    if (status != KVF_OK && status != KVF_PENDING) {
        set_last_error("%s", lane->problem);
    }
    uint64_t now_ns = clock_now_ns();
    if (status == KVF_PENDING && lane->facts.pace == PACE_WAKES) {
        lane->awake_until_ns = now_ns + AWAKE_NS;
    } else if (status == KVF_OK && now_ns < lane->awake_until_ns) {
        sched_yield();
        status = KVF_PENDING;
    }
    lane->is_due = status == KVF_PENDING;
    if (status == KVF_OK && lane->stirred && event_add(lane->stirred, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    return retire(bulk, lane) && status == KVF_OK ? KVF_PENDING : status;
}

static void ask_peer_to_poll(struct bulk *bulk)
{
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= bulk->poll_until_ns) {
        bulk->poll_until_ns = now_ns + POLL_NS / 2;
        link_send_frame(bulk->link, FRAME_POLL, NULL, 0);
    }
}

kvf_status bulk_work(struct link *link)
{
    struct bulk *bulk = link->bulk;
    if (!bulk) {
        next_read(link);
        return KVF_OK;
    }
    if (bulk->awaits_turn) {
        return KVF_OK;
    }
    TRY(is_worth_dealing(bulk) ? deal(bulk) : KVF_OK);
    bool is_reading = !STAILQ_EMPTY(&link->reads);
    bool is_served = link->is_incoming && clock_now_ns() < bulk->poll_until_ns;
    bool is_busy = is_reading && bulk->peer_polls;
    if (is_busy) {
        ask_peer_to_poll(bulk);
    }
    bool takes_turns = bulk->lanes[0].facts.pace == PACE_TURNS;
    for (struct lane *lane = bulk->lanes; lane < bulk->lanes + bulk->lane_count; lane++) {
        bool is_polled = lane->facts.pace != PACE_WAKES && (is_reading || is_served);
        // A library that is still connecting refuses slices, and need not say when it has done.
        bool is_refusing = bulk->dealing && lane->started_count == lane->retired_count;
        lane->is_due |= is_polled;
        is_busy |= !takes_turns && (is_polled || is_refusing);
    }
    progress_lanes(bulk, is_reading);
    for (struct lane *lane = bulk->lanes; lane < bulk->lanes + bulk->lane_count; lane++) {
        kvf_status status = note_progress(bulk, lane);
        TRY(status == KVF_PENDING ? KVF_OK : status);
        is_busy |= status == KVF_PENDING;
    }
    if (takes_turns && is_reading && !is_busy) {
        bulk->awaits_turn = true;
        link_send_frame(link, FRAME_TURN, NULL, 0);
    }
    return is_busy ? KVF_PENDING : KVF_OK;
}

static kvf_status serve(struct bulk *bulk, const uint8_t *wants, size_t size_bytes)
{
    const struct transport *transport = bulk->link->transport;
    struct want want;
    if (size_bytes % sizeof want != 0) {
        return FAIL(KVF_INVALID, "a request for memory is cut short");
    }
    for (size_t at = 0; at < size_bytes; at += sizeof want) {
        memcpy(&want, wants + at, sizeof want);
        if (want.rail >= bulk->lane_count ||
            !lies_within(want.offset, want.size_bytes, transport->memory_bytes)) {
            return FAIL(KVF_INVALID, "a request reaches outside the shared memory or its lanes");
        }
        struct lane *lane = &bulk->lanes[want.rail];
        struct slice slice = {.local = transport->memory + want.offset,
                              .size_bytes = want.size_bytes,
                              .number = want.number};
        TRY(bulk->backend->serve(lane->channel, &slice));
        lane->is_due = true;
    }
    return KVF_OK;
}

kvf_status bulk_take_frame(struct bulk *bulk, struct link_frame frame, const uint8_t *body)
{
    const struct lane *first = &bulk->lanes[0];
    bool is_callee = bulk->link->is_incoming;
    if (frame.type == FRAME_WANT && is_callee && !first->facts.is_one_sided) {
        return serve(bulk, body, frame.body_bytes);
    }
    if (frame.type == FRAME_POLL && is_callee && first->facts.pace != PACE_TURNS) {
        bulk->poll_until_ns = clock_now_ns() + POLL_NS;
        return KVF_OK;
    }
    if (frame.type == FRAME_TURN && is_callee && first->facts.pace == PACE_TURNS) {
        kvf_status status = bulk->backend->progress(first->channel);
        link_send_frame(bulk->link, FRAME_TURN, NULL, 0);
        return status == KVF_PENDING ? KVF_OK : status;
    }
    if (frame.type == FRAME_TURN && bulk->awaits_turn) {
        bulk->awaits_turn = false;
        return KVF_OK;
    }
    return FAIL(KVF_INVALID, "a frame of type %u is out of place", frame.type);
}
