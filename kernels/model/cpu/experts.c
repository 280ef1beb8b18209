#include "base/util.h"
#include "kernels/model/cpu/device.h"

kvf_status cpu_experts_open(struct device *device)
{
    (void)device;
    return KVF_OK;
}

kvf_status cpu_experts_create(struct device *device, const struct expert_weights *weights,
                              const struct experts **experts)
{
    (void)device;
    (void)weights;
    (void)experts;
    return KVF_UNSUPPORTED;
}

void cpu_add_experts(struct device *device, const struct experts *experts, const void *in,
                     uint32_t row_count, void *out)
{
    (void)device;
    (void)experts;
    (void)in;
    (void)row_count;
    (void)out;
    ASSERT(false);
}
