#include "engine/template/jinja/work.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_DEPTH = 512,
    MAX_STEPS = 50 * 1000 * 1000,
    MAX_MEMORY_MIB = 512,
    BYTES_PER_STEP = 16,
    MESSAGE_BYTES = 600,
};

struct allocation {
    struct allocation *next;
    max_align_t data[];
};

kvf_status work_run(struct work *work, void (*job)(struct work *, void *), void *context)
{
    if (setjmp(work->escape) == 0) {
        job(work, context);
    }
    return work->status;
}

void work_free(struct work *work)
{
    while (work->allocations) {
        struct allocation *next = work->allocations->next;
        free(work->allocations);
        work->allocations = next;
    }
}

void work_stop(struct work *work, kvf_status status, const char *format, ...)
{
    char message[MESSAGE_BYTES + 2] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    // It may quote a user and go back to them as JSON, so it is cut between characters.
    size_t end = MESSAGE_BYTES;
    while (end > 0 && (message[end] & 0xc0) == 0x80) {
        end--;
    }
    message[end] = '\0';
    if (work->line > 0) {
        set_last_error("line %u: %s", work->line, message);
    } else {
        set_last_error("%s", message);
    }
    work->status = status;
    longjmp(work->escape, 1);
}

void *work_allocate(struct work *work, size_t size_bytes)
{
    work->memory_bytes += sizeof(struct allocation) + size_bytes;
    if (work->memory_bytes > MAX_MEMORY_MIB * MIB) {
        WORK_FAIL(work, "it needs more than %d MiB of memory", MAX_MEMORY_MIB);
    }
    struct allocation *allocation = calloc(1, sizeof *allocation + size_bytes);
    if (!allocation) {
        work_stop(work, KVF_NO_MEMORY, "out of memory");
    }
    allocation->next = work->allocations;
    work->allocations = allocation;
    return allocation->data;
}

void work_step(struct work *work, size_t size_bytes)
{
    work->steps += 1 + size_bytes / BYTES_PER_STEP;
    if (work->steps > MAX_STEPS) {
        WORK_FAIL(work, "it takes more than %d steps", MAX_STEPS);
    }
}

void work_enter(struct work *work)
{
    work_step(work, 0);
    if (++work->depth > MAX_DEPTH) {
        WORK_FAIL(work, "it nests more than %d deep", MAX_DEPTH);
    }
}

void work_leave(struct work *work)
{
    work->depth--;
}
