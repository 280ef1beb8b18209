#include "tests/simulation/model.h"

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

#define GRACE_NS (100 * NS_PER_MS) // for threads that are slow to be run

enum {
    MAX_RECORDS = 1 << 14
};

struct stored {
    struct text text;
    uint32_t flushed_machines;
    uint64_t began_ns;
    uint64_t submitted_ns;
};

struct purge {
    enum purge_scope scope;
    struct text example;
    uint64_t began_ns;
    uint64_t confirmed_ns;
    uint32_t missed_machines;
};

static struct stored stores[MAX_RECORDS]; // by stamp
static uint32_t last_stamp;
static struct purge purges[MAX_RECORDS];
static uint32_t purge_count;
static uint64_t forgot_ns[MAX_MACHINES];

void model_server_starts(uint32_t machine)
{
    forgot_ns[machine] = world.nodes[machine].drive_count == 0 ? now_ns : 0;
}

uint32_t model_begin_store(const struct text *text)
{
    ASSERT(last_stamp + 1 < MAX_RECORDS);
    stores[++last_stamp] = (struct stored){*text, .began_ns = now_ns, .submitted_ns = NO_DEADLINE};
    return last_stamp;
}

void model_store_submitted(uint32_t stamp)
{
    stores[stamp].submitted_ns = now_ns;
}

// ---- Nothing purged comes back ----

struct purge *model_begin_purge(enum purge_scope scope, const struct text *example)
{
    ASSERT(purge_count < MAX_RECORDS);
    purges[purge_count] = (struct purge){scope, *example, now_ns, NO_DEADLINE, 0};
    return &purges[purge_count++];
}

void model_confirm_purge(struct purge *purge, uint32_t missed_machines)
{
    purge->confirmed_ns = now_ns;
    purge->missed_machines = missed_machines;
}

static bool selects(const struct purge *purge, const struct text *text)
{
    bool is_of_tenant = text->tenant == purge->example.tenant;
    switch (purge->scope) {
    case PURGE_MODEL:
        return text->model == purge->example.model;
    case PURGE_TENANT:
        return is_of_tenant;
    case PURGE_SALT:
        return is_of_tenant && text->is_salted == purge->example.is_salted;
    default:
        return true;
    }
}

// A node that was missed still has the chunks. The others are safe from it only as long as they
// remember the purge, and it gets their word of it, which is sent once over each link.
static bool binds(const struct purge *purge, uint32_t machine)
{
    return purge->missed_machines == 0 ||
           (!(purge->missed_machines >> machine & 1) && forgot_ns[machine] < purge->began_ns &&
            !fault_has_struck(FAULT_LOST_MESSAGE));
}

static bool a_drive_has_lied(void)
{
    return fault_has_struck(FAULT_LOST_WRITE) || fault_has_struck(FAULT_MISDIRECTED_WRITE);
}

void model_check_served(uint32_t stamp, uint32_t machine, uint64_t began_ns)
{
    ASSERT(stamp > 0 && stamp <= last_stamp);
    // A shard that is stored again where it lay before a purge has the checksum's identity of the
    // old one. If the drive only claims to have written it, nothing tells the two apart.
    if (a_drive_has_lied()) {
        return;
    }
    const struct stored *stored = &stores[stamp];
    for (const struct purge *purge = purges; purge < purges + purge_count; purge++) {
        bool lies_between =
            stored->submitted_ns < purge->began_ns && purge->confirmed_ns < began_ns;
        REQUIRE(!lies_between || !selects(purge, &stored->text) || !binds(purge, machine),
                "the KV of store %u has come back after the purge at %.6f", stamp,
                (double)purge->began_ns / NS_PER_SECOND);
    }
}

// ---- What a flush confirmed survives ----

void model_confirm_flush(uint32_t stamp, uint32_t machine)
{
    stores[stamp].flushed_machines |= 1U << machine;
}

// A purge that has not been carried out everywhere may yet arrive, and takes newer chunks too.
static bool may_be_purged(const struct stored *stored)
{
    bool may_be = false;
    for (const struct purge *purge = purges; purge < purges + purge_count; purge++) {
        bool was_over = purge->confirmed_ns < stored->began_ns && purge->missed_machines == 0 &&
                        !fault_has_struck(FAULT_REPEATED_MESSAGE);
        may_be |= selects(purge, &stored->text) && !was_over;
    }
    return may_be;
}

// Damage spreads with copies, and a store drops what it cannot read. Writes and syncs that fail
// and say so are no excuse.
static bool may_be_damaged(void)
{
    return a_drive_has_lied() || fault_has_struck(FAULT_READ) ||
           fault_has_struck(FAULT_BULK_DAMAGE);
}

const struct text *model_next_durable(uint32_t machine, uint32_t *stamp)
{
    bool keeps = world.nodes[machine].drive_count > 0 && world.has_ample_disks && !may_be_damaged();
    while (keeps && *stamp < last_stamp) {
        const struct stored *stored = &stores[++*stamp];
        if ((stored->flushed_machines >> machine & 1) && !may_be_purged(stored)) {
            return &stored->text;
        }
    }
    return NULL;
}

// ---- Every call ends by its deadline ----

struct stopwatch stopwatch_start(void)
{
    return (struct stopwatch){now_ns, this_process()->frozen_ns};
}

void stopwatch_check(struct stopwatch stopwatch, uint64_t timeout_ms, const char *call)
{
    uint64_t frozen_ns = this_process()->frozen_ns - stopwatch.frozen_ns;
    uint64_t taken_ns = now_ns - stopwatch.began_ns - frozen_ns;
    REQUIRE(taken_ns <= timeout_ms * NS_PER_MS + GRACE_NS, "%s took %lu ms, and had %lu", call,
            taken_ns / NS_PER_MS, timeout_ms);
}
