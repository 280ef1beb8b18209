// A link's bulk data: a channel on each rail, and the reads that are dealt out over them.
#ifndef KVFERRY_TRANSPORT_BULK_H
#define KVFERRY_TRANSPORT_BULK_H

#include "transport/state.h"

struct lane {
    struct channel *channel;
    struct channel_facts facts;
    struct event *stirred;
    bool is_due; // for progress
    uint64_t awake_until_ns;
    kvf_status progress;        // how the last went
    char problem[REASON_BYTES]; // if it failed

    // Rings, in which slice number N lies at N % MAX_SLICES.
    struct slice slices[MAX_SLICES];
    struct read *reads[MAX_SLICES];
    uint64_t started_count;
    uint64_t retired_count;
    uint64_t bytes_in_flight;
};

struct bulk {
    struct link *link;
    const struct backend *backend;
    uint64_t peer_memory_bytes;
    bool peer_polls;
    uint64_t poll_until_ns; // the callee polls until then, and the reader need not ask again
    bool awaits_turn;
    struct read *dealing; // the read that is being cut into slices
    size_t next_lane;
    size_t lane_count;
    struct lane lanes[];
};

// ---- channels.c ----

// Sets link->bulk, also when it fails, and sends our offer.
kvf_status bulk_open(struct link *link);
kvf_status bulk_join(struct bulk *bulk, const uint8_t *offers, size_t size_bytes);

// Both ends have joined. Describes the lanes.
void bulk_settle(struct bulk *bulk, char *text, size_t text_bytes);

// Afterwards nothing writes to the memory of the link's reads. Takes NULL.
void bulk_close(struct bulk *bulk);

// ---- reads.c ----

kvf_status bulk_take_frame(struct bulk *bulk, struct link_frame frame, const uint8_t *body);

// For a link that is up. KVF_PENDING asks to be called again without waiting.
kvf_status bulk_work(struct link *link);

#endif
