// What an engine is made of, for the files of this folder.
#ifndef KVFERRY_ENGINE_STATE_H
#define KVFERRY_ENGINE_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "engine/model/runner.h"
#include "engine/setup.h"
#include "engine/tiers/stream.h"
#include "engine/tiers/tiers.h"

// It is freed once the scheduler has forgotten it and the owner has taken its last event.
struct job {
    struct sequence sequence; // first, so that the scheduler's pointer is the job's
    struct tiers_entry entry;
    void *owner;
    atomic_uint holder_count;

    // Under the mailbox's lock.
    TAILQ_ENTRY(job) arrival_link;
    TAILQ_ENTRY(job) abort_link;
    TAILQ_ENTRY(job) end_link;
    bool is_aborting; // it is among the aborts
    bool has_ended;
    bool lost_token; // for lack of memory
    struct engine_event last_event;
};

TAILQ_HEAD(job_queue, job);

// A job's last event lies in the job, so that it cannot be lost, and is taken after the tokens.
struct events {
    struct buffer tokens; // struct engine_event
    struct job_queue ended;
};

struct engine_stats {
    struct scheduler_counts scheduler;
    struct tiers_report tiers;
    uint32_t waiting_count;
    uint32_t active_count;
    uint32_t used_block_count;
    uint32_t free_block_count; // both as --kv-blocks counts them
};

// All that the two threads share.
struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t has_mail; // for the engine's thread
    int event_fd;            // for the owner
    struct job_queue arrivals;
    uint32_t arrival_count;
    struct job_queue aborts;
    struct events events;
    struct engine_stats stats;
    bool has_alarm; // a rank has failed, which the engine's thread has yet to see
    bool is_closing;
    bool has_failed;
    char failure[512];
};

struct engine {
    // Fixed once it is open.
    struct engine_facts facts;
    struct config config;
    struct buffer config_text; // names the KV; the file may have been replaced since
    struct safetensors *tensors;
    bool computes_from_files; // the device reads the weights where they are mapped
    uint32_t steps_in_flight;
    struct ranks *ranks;
    struct model model;
    struct tiers *tiers; // or NULL
    pthread_t thread;
    bool has_thread;

    // Its thread's.
    struct runner *runner;
    struct scheduler scheduler;
    struct schedule steps[MARK_COUNT];
    uint64_t launched_ns[MARK_COUNT];
    uint64_t completed_ns;
    uint64_t long_due_ns; // until when the long sequence leaves the device to the others
    struct stream stream;
    struct costs costs;
    uint64_t launched_count;
    uint64_t completed_count;

    struct mailbox mailbox;

    // The owner's.
    struct events taken;
    size_t taken_position;
};

// Every rank calls this, once the checkpoint is open. It leaves the runner warm.
kvf_status engine_open_model(struct engine *engine, const struct engine_params *params,
                             struct device_params *limits);

// Sizes and allocates the KV pool, and may shorten max_model_len to suit it.
kvf_status engine_open_pool(struct engine *engine, const struct engine_params *params,
                            uint32_t max_rows);

// A follower runs the leader's steps until that has gone.
kvf_status engine_follow(struct engine *engine);

// From any thread.
void mailbox_raise_alarm(void *mailbox);

// The rest is for the engine's thread.
void *engine_run(void *engine);
struct scheduler_hooks engine_hooks(struct engine *engine);

// Queues an event. `drawn` may be NULL.
void mailbox_post(struct mailbox *mailbox, struct job *job, const struct drawn *drawn,
                  enum finish finish);
void job_release(struct job *job);

#endif
