// Brings shards from a drive into the RAM that a fetch has found for them. Nothing is verified
// here: the reader checks each cell where it lands.
#include "kvstore/core/residency.h"

size_t disk_start_reads(struct store *store, const struct claim *claims, size_t count)
{
    size_t started = 0;
    while (started < count) {
        struct chunk *chunk = claims[started].chunk;
        struct shard *shards[MAX_RECORD_SHARDS] = {claims[started].shard};
        uint32_t length = 1;
        while (length < COUNT_OF(shards) && started + length < count &&
               claims[started + length].chunk == chunk &&
               disk_shard_follows(shards[length - 1], claims[started + length].shard)) {
            shards[length] = claims[started + length].shard;
            length++;
        }
        if (!disk_submit(store, JOB_READ, chunk, shards, length)) {
            break;
        }
        started += length;
    }
    return started;
}

void disk_finish_read(struct store *store, const struct job *job)
{
    bool was_dead = job->segments[0].shard->flags & SHARD_DEAD;
    for (uint32_t i = 0; i < job->segment_count && job->error == 0; i++) {
        job->segments[i].shard->flags ^= SHARD_READING | SHARD_IN_RAM;
    }
    if (job->error != 0 && !was_dead) {
        residency_kill(store, job->chunk, SHARD_FILLING);
    }
    store->tickets.reads_finished = true;
}
