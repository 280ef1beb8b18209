// One expert after the other takes the rows that chose it. So whatever the batch, a row's experts
// are added in the order of their indices.
#include <string.h>

#include "base/status.h"
#include "kernels/model/cpu/device.h"
#include "kernels/model/cpu/routing.h"

struct experts {
    const struct weight *router;
    float biases[MAX_EXPERTS];
    const struct weight *gate_ups[MAX_EXPERTS];
    const struct weight *downs[MAX_EXPERTS];
};

struct member {
    uint32_t row;
    float factor;
};

struct expert_space {
    float *logits;                    // [row][expert]
    struct expert_choice *choices;    // [row][chosen]
    struct member *members;           // the same, sorted by expert
    uint32_t starts[MAX_EXPERTS + 1]; // of each expert's members

    // For the members of one expert.
    float *rows;    // [member][width]: what it takes, and then what it gives
    float *gate_up; // [member][2][expert_width]
    float *hidden;  // [member][expert_width]
};

static kvf_status allocate_rows(struct device *device, size_t row_bytes, void *memory)
{
    return cpu_allocate(device, device->params.max_rows * row_bytes, memory);
}

kvf_status cpu_experts_open(struct device *device)
{
    const struct device_params *params = &device->params;
    const struct routing *routing = &params->routing;
    if (routing->expert_count == 0) {
        return KVF_OK;
    }
    const char *flaw = routing_flaw(routing);
    if (flaw) {
        return FAIL(KVF_UNSUPPORTED, "%s", flaw);
    }
    if (params->width == 0 || params->width % WIDTH_MULTIPLE != 0 || params->expert_width == 0 ||
        params->expert_width % WIDTH_MULTIPLE != 0) {
        return FAIL(KVF_UNSUPPORTED, "the experts' widths of %u and %u are not multiples of %d",
                    params->width, params->expert_width, WIDTH_MULTIPLE);
    }
    TRY(cpu_allocate(device, sizeof *device->expert_space, (void **)&device->expert_space));
    struct expert_space *space = device->expert_space;
    TRY(allocate_rows(device, routing->expert_count * sizeof(float), &space->logits));
    TRY(allocate_rows(device, routing->chosen_count * sizeof *space->choices, &space->choices));
    TRY(allocate_rows(device, routing->chosen_count * sizeof *space->members, &space->members));
    TRY(allocate_rows(device, params->width * sizeof(float), &space->rows));
    TRY(allocate_rows(device, 2 * params->expert_width * sizeof(float), &space->gate_up));
    return allocate_rows(device, params->expert_width * sizeof(float), &space->hidden);
}

static kvf_status check_shape(const char *name, const struct weight *weight, uint32_t row_count,
                              uint32_t column_count)
{
    if (weight->row_count != row_count || weight->column_count != column_count) {
        return FAIL(KVF_INVALID, "%s is %u x %u, not %u x %u", name, weight->row_count,
                    weight->column_count, row_count, column_count);
    }
    return KVF_OK;
}

kvf_status cpu_experts_create(struct device *device, const struct expert_weights *weights,
                              const struct experts **created)
{
    const struct device_params *params = &device->params;
    if (!device->expert_space) {
        return FAIL(KVF_INVALID, "the device was opened for a model without experts");
    }
    TRY(check_shape("the router", weights->router, params->routing.expert_count, params->width));
    struct experts *experts = NULL;
    TRY(cpu_allocate(device, sizeof *experts, (void **)&experts));
    experts->router = weights->router;
    for (uint32_t i = 0; i < params->routing.expert_count; i++) {
        TRY(check_shape("an expert's gate and up", weights->gate_ups[i], 2 * params->expert_width,
                        params->width));
        TRY(check_shape("an expert's down", weights->downs[i], params->width,
                        params->expert_width));
        experts->biases[i] = weights->biases ? weights->biases[i] : 0;
        experts->gate_ups[i] = weights->gate_ups[i];
        experts->downs[i] = weights->downs[i];
    }
    *created = experts;
    return KVF_OK;
}

static void route_row(const struct device *device, const void *arguments, size_t row)
{
    const struct experts *experts = arguments;
    const struct routing *routing = &device->params.routing;
    const struct expert_space *space = device->expert_space;
    cpu_route(routing, space->logits + row * routing->expert_count, experts->biases,
              space->choices + row * routing->chosen_count);
}

static void sort_by_expert(struct expert_space *space, const struct routing *routing,
                           uint32_t row_count)
{
    uint32_t choice_count = row_count * routing->chosen_count;
    memset(space->starts, 0, sizeof space->starts);
    for (uint32_t i = 0; i < choice_count; i++) {
        space->starts[space->choices[i].expert]++;
    }
    for (uint32_t i = 0; i < routing->expert_count; i++) {
        space->starts[i + 1] += space->starts[i];
    }
    // Each of `starts` is now an end, and moves back as its expert fills.
    for (uint32_t i = choice_count; i-- > 0;) {
        struct expert_choice choice = space->choices[i];
        space->members[--space->starts[choice.expert]] =
            (struct member){i / routing->chosen_count, choice.factor};
    }
}

struct visit {
    const struct member *members;
    const float *in;
    float *out;
};

static void take_row(const struct device *device, const void *arguments, size_t index)
{
    const struct visit *visit = arguments;
    size_t width = device->params.width;
    memcpy(device->expert_space->rows + index * width,
           visit->in + visit->members[index].row * width, width * sizeof(float));
}

static void give_row(const struct device *device, const void *arguments, size_t index)
{
    const struct visit *visit = arguments;
    size_t width = device->params.width;
    struct member member = visit->members[index];
    const float *result = device->expert_space->rows + index * width;
    float *out = visit->out + member.row * width;
    for (size_t i = 0; i < width; i++) {
        out[i] += member.factor * result[i];
    }
}

void cpu_add_experts(struct device *device, const struct experts *experts, const void *in,
                     uint32_t row_count, void *out)
{
    const struct device_params *params = &device->params;
    const struct routing *routing = &params->routing;
    struct expert_space *space = device->expert_space;
    ASSERT(row_count <= params->max_rows);
    cpu_linear(device, in, experts->router, NULL, row_count, space->logits);
    cpu_for_each_row(device, row_count, routing->expert_count * routing->chosen_count, route_row,
                     experts);
    sort_by_expert(space, routing, row_count);
    for (uint32_t i = 0; i < routing->expert_count; i++) {
        struct visit visit = {space->members + space->starts[i], in, out};
        uint32_t count = space->starts[i + 1] - space->starts[i];
        cpu_for_each_row(device, count, params->width, take_row, &visit);
        cpu_linear(device, space->rows, experts->gate_ups[i], NULL, count, space->gate_up);
        cpu_gate(device, space->gate_up, params->expert_width, count, space->hidden);
        cpu_linear(device, space->hidden, experts->downs[i], NULL, count, space->rows);
        cpu_for_each_row(device, count, params->width, give_row, &visit);
    }
}
