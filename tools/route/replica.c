#include "tools/route/replica.h"

#include <stdlib.h>
#include <string.h>

#include <event2/http.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"

enum {
    SILENT_CHECKS = 2
};

// Until a check succeeds.
static void mark_down(struct replica *replica, const char *why)
{
    if (replica->is_healthy || !replica->was_judged) {
        LOG_WARNING("replica %s is down: %s", replica->address.text, why);
    }
    replica->is_healthy = false;
    *replica->node = '\0'; // it may come back with another store
    replica->was_judged = true;
}

void replica_note_end(struct replica *replica, enum upstream_end end, const char *what,
                      const char *why)
{
    replica->failure_count += end != UPSTREAM_STOPPED;
    if (end == UPSTREAM_UNREACHABLE) {
        mark_down(replica, why);
    } else if (end != UPSTREAM_STOPPED) {
        LOG_WARNING("replica %s failed %s: %s", replica->address.text, what, why);
    }
}

static void mark_up(struct replica *replica)
{
    if (!replica->is_healthy) {
        LOG_INFO("replica %s is up", replica->address.text);
    }
    replica->is_healthy = true;
    replica->was_judged = true;
}

static void schedule_check(struct replica *replica, uint32_t delay_ms)
{
    event_add(replica->check_due, TIMEVAL_OF_MS(delay_ms));
}

static bool on_check_head(void *argument, const struct upstream_head *head)
{
    struct replica *replica = argument;
    replica->check_status = head->status;
    return true;
}

static enum upstream_flow on_check_body(void *argument, const char *bytes, size_t size_bytes)
{
    (void)argument;
    (void)bytes;
    (void)size_bytes;
    return UPSTREAM_TAKEN;
}

static void on_check_end(void *argument, enum upstream_end end, const char *why)
{
    struct replica *replica = argument;
    const struct health_params *health = replica->health;
    if (end != UPSTREAM_COMPLETE) {
        mark_down(replica, why);
    } else if (replica->check_status != HTTP_OK) {
        char answer[64];
        snprintf(answer, sizeof answer, "its /health answers %d", replica->check_status);
        mark_down(replica, answer);
    } else {
        mark_up(replica);
    }
    upstream_close(replica->check);
    replica->check = NULL;
    schedule_check(replica, health->interval_ms);
    replica->silent_count = end == UPSTREAM_SILENT ? replica->silent_count + 1 : 0;
    if (replica->silent_count >= SILENT_CHECKS) {
        health->on_silent(health->context, replica); // last, since it may close a retired replica
    }
}

// On a new connection, since a server that is stopping may still answer on its old ones.
static void on_check_due(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct replica *replica = argument;
    struct upstream_request request = {
        .method = "GET",
        .target = "/health",
        .silence_timeout_ms = replica->health->timeout_ms,
        .needs_new_connection = true,
    };
    struct upstream_watcher watcher = {on_check_head, on_check_body, on_check_end, replica};
    if (upstream_open(replica->health->transfers, replica->address.text, replica->origin->authority,
                      &request, watcher, &replica->check) != KVF_OK) {
        schedule_check(replica, replica->health->interval_ms);
    }
}

kvf_status replica_open(const struct origin *origin, const struct address *address,
                        const struct health_params *health, struct replica **opened)
{
    struct replica *replica = malloc(sizeof *replica);
    if (!replica) {
        return FAIL_NO_MEMORY();
    }
    // A replica that comes back has the same id, since its store may well have kept its prefixes.
    uint64_t seed = XXH3_64bits(origin->authority, strlen(origin->authority));
    *replica = (struct replica){
        .standing.id = (uint32_t)XXH3_64bits_withSeed(address->text, strlen(address->text), seed),
        .origin = origin,
        .address = *address,
        .health = health,
        .check_due = evtimer_new(transfers_events(health->transfers), on_check_due, replica),
    };
    if (!replica->check_due) {
        free(replica);
        return FAIL_NO_MEMORY();
    }
    schedule_check(replica, 0);
    *opened = replica;
    return KVF_OK;
}

void replica_close(struct replica *replica)
{
    upstream_close(replica->check);
    event_free(replica->check_due);
    free(replica);
}
