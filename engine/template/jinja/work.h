// One bounded piece of work: parsing a template, or rendering it once.
//
// It owns every allocation made on its behalf until work_free, and nothing else is ever held. So a
// failure at any depth can jump straight back to work_run, and no caller has a status to check.
#ifndef KVFERRY_ENGINE_TEMPLATE_JINJA_WORK_H
#define KVFERRY_ENGINE_TEMPLATE_JINJA_WORK_H

#include <setjmp.h>

#include "base/status.h"

// Starts as {0}, and belongs to one thread.
struct work {
    jmp_buf escape;
    kvf_status status;
    struct allocation *allocations;
    size_t memory_bytes;
    uint64_t steps;
    unsigned depth;
    unsigned line; // of the template, for messages; 0 outside it
};

kvf_status work_run(struct work *work, void (*job)(struct work *, void *), void *context);
void work_free(struct work *work);

// Ends the job, with a message that starts with the line.
PRINTF_LIKE(3)
__attribute__((noreturn)) void work_stop(struct work *work, kvf_status status, const char *format,
                                         ...);

#define WORK_FAIL(work, ...) work_stop((work), KVF_INVALID, __VA_ARGS__)
#define WORK_REFUSE(work, format, ...)                                                             \
    work_stop((work), KVF_UNSUPPORTED, format " is not supported", __VA_ARGS__)

// Zeroed, and never NULL.
__attribute__((returns_nonnull)) void *work_allocate(struct work *work, size_t size_bytes);

// Counts a step, and more for the bytes that it copies or scans.
void work_step(struct work *work, size_t size_bytes);

// Every recursion passes between these two. Entering is a step.
void work_enter(struct work *work);
void work_leave(struct work *work);

#endif
