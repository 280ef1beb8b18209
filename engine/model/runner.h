// Runs the scheduler's steps on the model's device.
#ifndef KVFERRY_ENGINE_MODEL_RUNNER_H
#define KVFERRY_ENGINE_MODEL_RUNNER_H

#include "engine/model/input.h"

struct runner;

// Takes the device memory that steps need, but for the pages.
kvf_status runner_open(const struct model *model, const struct device_params *limits,
                       uint32_t max_model_len, struct runner **runner);
void runner_close(struct runner *runner);

// Once the model has its pages: runs it once, and records the graphs, so that no request waits.
kvf_status runner_warm_up(struct runner *runner, struct costs *costs);

// `mark` is below MARK_COUNT, and is a step's own until runner_wait returns. Rank 0 packs the step
// into that mark's input, and the other ranks copy it into theirs.
void *runner_input(const struct runner *runner, uint32_t mark);
kvf_status runner_pack(struct runner *runner, const struct schedule *step, uint32_t mark,
                       struct packed_step *packed);

// Queues the step.
void runner_launch(const struct runner *runner, const struct packed_step *step, uint32_t mark,
                   struct kv_sources sources);

// Only rank 0 gets the draws.
kvf_status runner_wait(struct runner *runner, uint32_t mark, const struct drawn **drawn);

// Once it has been waited for: whether any rank lacked far keys of that step.
bool runner_lost_keys(const struct runner *runner, uint32_t mark);

#endif
