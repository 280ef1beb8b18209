// Pack and unpack for pages on a GPU: the table of the module "cuda".
#ifndef KVFERRY_KERNELS_KV_CUDA_MODULE_H
#define KVFERRY_KERNELS_KV_CUDA_MODULE_H

#include "base/module.h"
#include "kernels/kv/batch.h"

// A lane is a share of the staging memory. One thread drives each, and while it waits for its
// batch the others keep the bus busy.
enum {
    KV_CUDA_LANES = 4
};

struct kv_cuda_device {
    char name[256];
    char bus_id[32]; // as under /sys/bus/pci/devices
    uint64_t memory_bytes;
    bool has_kernels; // this build has code that runs on it
};

struct kv_cuda_mover;

// Every call leaves the thread's current CUDA context as it was.
struct kv_cuda {
    struct module_header header;

    // Why this thread's last call failed.
    const char *(*last_error)(void);
    kvf_status (*count_devices)(int *count);
    kvf_status (*describe)(int device, struct kv_cuda_device *description);

    // The device that `pointer` lies on, or -1 for any other memory.
    kvf_status (*locate)(const void *pointer, int *device);

    // Pinned memory is pinned for every device.
    kvf_status (*pin)(int device, void *memory, size_t size_bytes);
    void (*unpin)(int device, void *memory);

    // Takes `lane_bytes` of device memory for each lane of each direction.
    kvf_status (*open)(int device, uint64_t lane_bytes, struct kv_cuda_mover **mover);
    void (*close)(struct kv_cuda_mover *mover);

    // Marks the work now queued on the caller's stream.
    kvf_status (*fence_create)(struct kv_cuda_mover *mover, void *stream, void **fence);
    bool (*fence_has_passed)(struct kv_cuda_mover *mover, void *fence);
    void (*fence_free)(struct kv_cuda_mover *mover, void *fence);

    // Returns when nothing of the batch is in flight, after a failure too. Each direction has its
    // own lanes, and so have the batches that measure.
    kvf_status (*run)(struct kv_cuda_mover *mover, uint32_t lane, const struct kv_batch *batch);
};

#endif
