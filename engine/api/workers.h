// Threads for work that would hold up the event loop. The loop's thread makes all of these calls.
#ifndef KVFERRY_ENGINE_API_WORKERS_H
#define KVFERRY_ENGINE_API_WORKERS_H

#include <sys/queue.h>

#include <event2/event.h>

#include "kvferry.h"

// The workers', with all that `run` touches, from workers_submit until `finish` is called.
struct task {
    void (*run)(void *context);    // on a worker
    void (*finish)(void *context); // then on the loop
    void *context;
    STAILQ_ENTRY(task) link;
};

struct workers;

kvf_status workers_open(struct event_base *events, const char *name, struct workers **workers);
void workers_submit(struct workers *workers, struct task *task);

// Every task must have finished.
void workers_close(struct workers *workers);

#endif
