// A follower's main thread: it runs the leader's steps, as many at a time as the leader does.
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "engine/state.h"

#define IDLE_NS (100 * NS_PER_MS)

static kvf_status complete_step(struct engine *engine)
{
    const struct drawn *drawn = NULL;
    return runner_wait(engine->runner, engine->completed_count++ % MARK_COUNT, &drawn);
}

// Returns false if the leader has gone.
static bool begin_stream(struct engine *engine, uint32_t far_count, struct far_keys *far)
{
    uint64_t salt_bytes = 0;
    if (!ranks_receive(engine->ranks, CHANNEL_STEPS, 0, &salt_bytes, sizeof salt_bytes)) {
        return false;
    }
    size_t size_bytes = far_count * sizeof(uint32_t) + salt_bytes;
    uint32_t *tokens = malloc(size_bytes);
    if (!tokens) {
        ranks_leave(engine->ranks, FAIL_NO_MEMORY());
    }
    bool has_come = ranks_receive(engine->ranks, CHANNEL_STEPS, 0, tokens, size_bytes);
    if (has_come) {
        *far = stream_begin(&engine->stream, (const char *)(tokens + far_count), tokens, far_count);
    }
    free(tokens);
    return has_come;
}

// The last step is waited for only when no other comes, which would have to wait too. But waited
// for it must be: if it has failed, the leader is stuck in it.
kvf_status engine_follow(struct engine *engine)
{
    while (true) {
        uint64_t in_flight = engine->launched_count - engine->completed_count;
        if (in_flight == MARK_COUNT ||
            (in_flight > 0 && !ranks_await(engine->ranks, CHANNEL_STEPS, 0, IDLE_NS))) {
            TRY(complete_step(engine));
            continue;
        }
        uint32_t mark = engine->launched_count++ % MARK_COUNT;
        struct packed_step step;
        struct far_keys far = {0};
        if (!ranks_receive(engine->ranks, CHANNEL_STEPS, 0, &step, sizeof step) ||
            !ranks_receive(engine->ranks, CHANNEL_STEPS, 0, runner_input(engine->runner, mark),
                           step.input_bytes) ||
            (step.far.far_count > 0 && !begin_stream(engine, step.far.far_count, &far))) {
            return KVF_OK;
        }
        runner_launch(engine->runner, &step, mark,
                      (struct kv_sources){follower_gate(&step.load_id), far});
    }
}
