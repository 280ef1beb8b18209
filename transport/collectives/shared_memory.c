// Collectives between processes on the CPU.
//
// In each turn every rank puts a piece in its own tray, all meet, and each reads the trays. Turns
// alternate between two trays, so one meeting a turn is enough. Sums go in the order of the ranks,
// which gives every rank the same bits, whatever else is in the batch.
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "transport/collectives/collective.h"

#define SPIN_NS NS_PER_MS

enum {
    CACHE_LINE_BYTES = 64,
    TRAY_VALUES = (MEETING_BYTES_A_RANK - CACHE_LINE_BYTES) / 2 / sizeof(float),
};

struct meeting {
    atomic_uint arrived_count;
    atomic_uint round; // a futex
    atomic_uint sleeper_count;
    atomic_bool is_interrupted;
    _Alignas(CACHE_LINE_BYTES) float trays[][2][TRAY_VALUES];
};

struct collective {
    struct meeting *meeting;
    uint32_t rank;
    uint32_t rank_count;
    uint32_t turn;
};

static const char *open_collective(const struct collective_params *params,
                                   struct collective **opened)
{
    *opened = malloc(sizeof **opened);
    if (!*opened) {
        return "out of memory";
    }
    **opened = (struct collective){params->meeting, params->rank, params->rank_count, 0};
    return NULL;
}

static void end_round(struct meeting *meeting)
{
    meeting->round++;
    if (meeting->sleeper_count > 0) {
        syscall(SYS_futex, &meeting->round, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

// The round is read before the flag, so an interrupt is seen as one or the other.
static bool meet(const struct collective *collective)
{
    struct meeting *meeting = collective->meeting;
    uint32_t round = meeting->round;
    if (meeting->is_interrupted) {
        return false;
    }
    if (++meeting->arrived_count == collective->rank_count) {
        meeting->arrived_count = 0;
        end_round(meeting);
    }
    for (uint64_t until_ns = clock_now_ns() + SPIN_NS;
         meeting->round == round && clock_now_ns() < until_ns;) {
        sched_yield(); // ranks may share a processor
    }
    while (meeting->round == round) {
        meeting->sleeper_count++;
        syscall(SYS_futex, &meeting->round, FUTEX_WAIT, round, NULL, NULL, 0);
        meeting->sleeper_count--;
    }
    return !meeting->is_interrupted;
}

static float *tray_of(const struct collective *collective, uint32_t rank)
{
    return collective->meeting->trays[rank][collective->turn % 2];
}

static void add(float *restrict sums, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        sums[i] += values[i];
    }
}

static bool take_turn(const struct collective_call *call, float *piece, size_t count)
{
    struct collective *collective = call->collective;
    size_t rank_stride = call->kind == COLLECTIVE_GATHER ? call->count : 0;
    uint32_t giver_count = call->kind == COLLECTIVE_BROADCAST ? 1 : collective->rank_count;
    collective->turn++;
    if (collective->rank < giver_count) {
        memcpy(tray_of(collective, collective->rank), piece + collective->rank * rank_stride,
               count * sizeof *piece);
    }
    if (!meet(collective)) {
        return false;
    }
    for (uint32_t rank = 0; rank < giver_count; rank++) {
        if (call->kind == COLLECTIVE_SUM && rank > 0) {
            add(piece, tray_of(collective, rank), count);
        } else if (rank != collective->rank) {
            memcpy(piece + rank * rank_stride, tray_of(collective, rank), count * sizeof *piece);
        }
    }
    return true;
}

static const char *run(const void *arguments, void *stream)
{
    (void)stream;
    const struct collective_call *call = arguments;
    ASSERT(call->dtype == DTYPE_FLOAT32);
    for (uint64_t done = 0; done < call->count; done += TRAY_VALUES) {
        if (!take_turn(call, (float *)call->values + done, MIN(call->count - done, TRAY_VALUES))) {
            return "the ranks were interrupted";
        }
    }
    return NULL;
}

static void interrupt(struct collective *collective)
{
    collective->meeting->is_interrupted = true;
    end_round(collective->meeting);
}

static void close_collective(struct collective *collective)
{
    free(collective);
}

const struct collective_ops *collective_ops_for_cpu(void)
{
    static const struct collective_ops ops = {
        {KVF_VERSION}, open_collective, run, interrupt, close_collective,
    };
    return &ops;
}
