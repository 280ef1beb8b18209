// The module "nccl": collectives between GPUs.
#include <atomic>
#include <cstdio>
#include <new>
#include <thread>

#include <nccl.h>

#include "transport/collectives/collective.h"

struct collective {
    ncclComm_t communicator;
    uint32_t rank;
    std::atomic<bool> is_interrupted;
    std::thread aborter;
};

namespace
{

struct Meeting {
    ncclUniqueId id;
    std::atomic<bool> has_id;
};

const char *explain(ncclResult_t result)
{
    thread_local char text[512];
    if (result == ncclSuccess) {
        return nullptr;
    }
    snprintf(text, sizeof text, "NCCL: %s: %s", ncclGetErrorString(result),
             ncclGetLastError(nullptr));
    return text;
}

ncclResult_t join(const collective_params &params, ncclComm_t *communicator)
{
    Meeting *meeting = static_cast<Meeting *>(params.meeting);
    if (params.rank == 0) {
        if (ncclResult_t result = ncclGetUniqueId(&meeting->id); result != ncclSuccess) {
            return result;
        }
        meeting->has_id = true;
    }
    while (!meeting->has_id) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return ncclCommInitRank(communicator, static_cast<int>(params.rank_count), meeting->id,
                            static_cast<int>(params.rank));
}

const char *open_collective(const collective_params *params, collective **opened)
{
    ncclComm_t communicator = nullptr;
    if (const char *failure = explain(join(*params, &communicator))) {
        return failure;
    }
    *opened = new (std::nothrow) collective{communicator, params->rank, false, {}};
    return *opened ? nullptr : "out of memory";
}

ncclDataType_t nccl_type(dtype type)
{
    if (type == DTYPE_FLOAT32) {
        return ncclFloat32;
    }
    return type == DTYPE_BFLOAT16 ? ncclBfloat16 : ncclFloat16;
}

const char *run(const void *arguments, void *opaque_stream)
{
    const collective_call &call = *static_cast<const collective_call *>(arguments);
    if (call.collective->is_interrupted) {
        return "the ranks were interrupted";
    }
    cudaStream_t stream = static_cast<cudaStream_t>(opaque_stream);
    ncclComm_t communicator = call.collective->communicator;
    ncclDataType_t type = nccl_type(call.dtype);
    char *values = static_cast<char *>(call.values);
    if (call.kind == COLLECTIVE_SUM) {
        return explain(
            ncclAllReduce(values, values, call.count, type, ncclSum, communicator, stream));
    }
    if (call.kind == COLLECTIVE_GATHER) {
        char *own = values + call.collective->rank * call.count * dtype_bytes(call.dtype);
        return explain(ncclAllGather(own, values, call.count, type, communicator, stream));
    }
    return explain(ncclBroadcast(values, values, call.count, type, 0, communicator, stream));
}

// The abort ends the kernels at once, but returns only when the last graph has been destroyed.
void interrupt(collective *ranks)
{
    if (!ranks->is_interrupted.exchange(true)) {
        ranks->aborter = std::thread(ncclCommAbort, ranks->communicator);
    }
}

void close_collective(collective *ranks)
{
    interrupt(ranks);
    ranks->aborter.join();
    delete ranks;
}

} // namespace

MODULE_TABLE(collective_ops) = {{KVF_VERSION}, open_collective, run, interrupt, close_collective};
