// Runs the scheduler's steps on the model's device.
#ifndef KVFERRY_ENGINE_MODEL_RUNNER_H
#define KVFERRY_ENGINE_MODEL_RUNNER_H

#include "engine/model/model.h"
#include "engine/scheduler/scheduler.h"

struct runner;

// Takes the device memory that steps need, but for the pages.
kvf_status runner_open(const struct model *model, const struct device_params *limits,
                       uint32_t max_model_len, struct runner **runner);
void runner_close(struct runner *runner);

// Once the model has its pages: runs it once, and records the graphs, so that no request waits.
kvf_status runner_warm_up(struct runner *runner);

// Queues a step. `mark` is below MARK_COUNT, and is the step's own until runner_wait returns.
kvf_status runner_launch(struct runner *runner, const struct schedule *step, uint32_t mark);
kvf_status runner_wait(struct runner *runner, uint32_t mark, const struct drawn **drawn);

#endif
