// Routed experts: their memory, and the order of their kernels. The host never learns what the rows
// chose, so a graph serves for any.
#ifndef KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_EXPERTS_CUH
#define KVFERRY_KERNELS_MODEL_CUDA_EXPERTS_EXPERTS_CUH

#include "kernels/model/cuda/experts/combine.cuh"
#include "kernels/model/cuda/experts/kernels.cuh"
#include "kernels/model/cuda/experts/router.cuh"

namespace model
{

struct ExpertTables {
    float biases[MAX_EXPERTS];
    const void *gate_ups[MAX_EXPERTS];
    const void *downs[MAX_EXPERTS];
};

struct ExpertSpace {
    ExpertKernels kernels;
    ChoiceLists lists;
    float *logits;  // [row][expert]
    float *factors; // [choice]
    void *hidden;   // [choice][expert_width]
    void *results;  // [choice][width]
};

} // namespace model

// In pinned host memory.
struct experts {
    weight router;
    model::ExpertTables *tables;
    model::ExpertTables host_tables;
};

namespace model
{

inline kvf_status check_expert_params(const device_params &params)
{
    if (const char *flaw = routing_flaw(&params.routing)) {
        return kv::refuse(KVF_UNSUPPORTED, "%s", flaw);
    }
    if (params.width == 0 || params.width % WIDTH_MULTIPLE != 0 || params.expert_width == 0 ||
        params.expert_width % WIDTH_MULTIPLE != 0) {
        return kv::refuse(KVF_UNSUPPORTED,
                          "the experts' widths of %u and %u are not multiples of %d", params.width,
                          params.expert_width, WIDTH_MULTIPLE);
    }
    // The kernels count blocks, packs and the places in lists in 32 bits.
    uint64_t row_items = std::max({params.width, params.expert_width, uint32_t{MAX_EXPERTS}});
    if (row_items * params.max_rows * params.routing.chosen_count / PACK > INT32_MAX ||
        uint64_t{params.max_rows} * params.routing.expert_count > INT32_MAX) {
        return kv::refuse(KVF_UNSUPPORTED,
                          "a batch may have too many rows for experts of this size");
    }
    return KVF_OK;
}

inline kvf_status open_experts(device *gpu)
{
    const device_params &params = gpu->params;
    if (params.routing.expert_count == 0) {
        return KVF_OK;
    }
    STATUS_TRY(check_expert_params(params));
    STATUS_TRY(allocate_host(gpu, sizeof(ExpertSpace), &gpu->expert_space));
    ExpertSpace &space = *gpu->expert_space;
    uint64_t pairs = uint64_t{params.max_rows} * params.routing.expert_count;
    uint64_t choices = uint64_t{params.max_rows} * params.routing.chosen_count;
    size_t value_bytes = dtype_bytes(params.dtype);
    space.lists.capacity = params.max_rows;
    STATUS_TRY(allocate(gpu, MAX_EXPERTS * sizeof(uint32_t), &space.lists.lengths));
    STATUS_TRY(allocate(gpu, pairs * sizeof(uint32_t), &space.lists.choices));
    STATUS_TRY(allocate(gpu, pairs * sizeof(float), &space.logits));
    STATUS_TRY(allocate(gpu, choices * sizeof(float), &space.factors));
    STATUS_TRY(allocate(gpu, choices * params.expert_width * value_bytes, &space.hidden));
    STATUS_TRY(allocate(gpu, choices * params.width * value_bytes, &space.results));
    CUDA_TRY(cudaMemsetAsync(space.lists.lengths, 0, MAX_EXPERTS * sizeof(uint32_t), gpu->stream));
    return prepare_expert_kernels(gpu, space.kernels);
}

inline kvf_status check_expert_shape(const char *name, const weight *matrix, uint32_t row_count,
                                     uint32_t column_count)
{
    if (matrix->row_count != row_count || matrix->column_count != column_count) {
        return kv::refuse(KVF_INVALID, "%s is %u x %u, not %u x %u", name, matrix->row_count,
                          matrix->column_count, row_count, column_count);
    }
    return KVF_OK;
}

inline kvf_status experts_create(device *gpu, const expert_weights *weights,
                                 const experts **created)
{
    const device_params &params = gpu->params;
    if (!gpu->expert_space) {
        return kv::refuse(KVF_INVALID, "the device was opened for a model without experts");
    }
    if (gpu->recording) {
        return kv::refuse(KVF_INVALID, "experts cannot be made while a graph is being recorded");
    }
    uint32_t count = params.routing.expert_count;
    STATUS_TRY(check_expert_shape("the router", weights->router, count, params.width));
    experts *memory = nullptr;
    STATUS_TRY(allocate_host(gpu, sizeof(experts), &memory));
    experts &layer = *memory;
    layer = {*weights->router, nullptr, {}};
    for (uint32_t i = 0; i < count; i++) {
        STATUS_TRY(check_expert_shape("an expert's gate and up", weights->gate_ups[i],
                                      2 * params.expert_width, params.width));
        STATUS_TRY(check_expert_shape("an expert's down", weights->downs[i], params.width,
                                      params.expert_width));
        layer.host_tables.biases[i] = weights->biases ? weights->biases[i] : 0;
        layer.host_tables.gate_ups[i] = weights->gate_ups[i]->values;
        layer.host_tables.downs[i] = weights->downs[i]->values;
    }
    STATUS_TRY(allocate(gpu, sizeof(ExpertTables), &layer.tables));
    transfer<cudaMemcpyHostToDevice>(gpu, layer.tables, &layer.host_tables, sizeof(ExpertTables));
    *created = &layer;
    return kept_failure(gpu);
}

inline void add_experts(device *gpu, const experts *layer, const void *in, uint32_t row_count,
                        void *out)
{
    const device_params &params = gpu->params;
    const ExpertSpace &space = *gpu->expert_space;
    if (row_count > params.max_rows) {
        keep_failure(gpu, kv::refuse(KVF_INVALID, "experts were given rows past max_rows"));
        return;
    }
    find_router_logits(gpu, in, layer->router, row_count, space.logits);
    uint32_t threads = divide_up(params.routing.expert_count, WARP_THREADS) * WARP_THREADS;
    launch(gpu, "route_rows", route_rows, {row_count, threads}, params.routing, space.logits,
           &layer->tables->biases[0], space.lists, space.factors);

    uint32_t chosen = params.routing.chosen_count;
    launch_product(gpu, space.kernels,
                   {space.lists, layer->tables->gate_ups, in, space.hidden, chosen, params.width,
                    2 * params.expert_width, true},
                   row_count * chosen);
    launch_product(gpu, space.kernels,
                   {space.lists, layer->tables->downs, space.hidden, space.results, 1,
                    params.expert_width, params.width, false},
                   row_count * chosen);

    uint32_t row_blocks = divide_up(params.width / PACK, COMBINE_THREADS);
    with_type(params.dtype, [&](auto type) {
        launch(gpu, "combine_experts", combine_experts<decltype(type)>,
               {row_count * row_blocks, COMBINE_THREADS}, space.results, space.factors, chosen,
               params.width, row_blocks, space.lists, out);
    });
}

} // namespace model

#endif
