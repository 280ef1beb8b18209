#include "connectors/client/mapping.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/client/client.h"

// The first slab from the wanted one on that is short of the goal, or -1.
static int next_slab(const struct mapping *mapping)
{
    uint32_t wanted = mapping->wanted_slab;
    for (uint32_t i = 0; i < mapping->slab_count; i++) {
        uint32_t slab = (wanted + i) % mapping->slab_count;
        if (mapping->slabs[slab] < mapping->goal) {
            return (int)slab;
        }
    }
    return -1;
}

// CUDA holds its own locks while it pins, so the slow part, faulting in, is done before.
static enum slab_state prepare_slab(struct mapping *mapping, uint32_t slab,
                                    const struct kv_cuda *cuda, int device)
{
    uint8_t *memory = mapping->memory + slab * mapping->slab_bytes;
    uint64_t size = MIN(mapping->slab_bytes, mapping->size_bytes - slab * mapping->slab_bytes);
    shared_memory_populate(memory, size, &mapping->detaching);
    if (!cuda || mapping->detaching) {
        return SLAB_POPULATED;
    }
    return cuda->pin(device, memory, size) == KVF_OK ? SLAB_PINNED : SLAB_UNPINNABLE;
}

static void *run_pinner(void *argument)
{
    kvf_client *client = argument;
    struct mapping *mapping = &client->mapping;
    bool has_complained = false;
    pthread_mutex_lock(&client->lock);
    while (!mapping->detaching) {
        int slab = next_slab(mapping);
        if (slab < 0) {
            pthread_cond_broadcast(&client->changed);
            pthread_cond_wait(&mapping->has_work, &client->lock);
            continue;
        }
        const struct kv_cuda *cuda = mapping->cuda;
        int device = mapping->device;
        pthread_mutex_unlock(&client->lock);
        mapping->slabs[slab] = prepare_slab(mapping, (uint32_t)slab, cuda, device);
        if (cuda && mapping->slabs[slab] == SLAB_UNPINNABLE && !has_complained) {
            LOG_WARNING(
                "cannot pin the RAM tier (%s): copying from pageable memory, which is slower",
                cuda->last_error());
            has_complained = true;
        }
        pthread_mutex_lock(&client->lock);
        if (cuda && !has_complained && next_slab(mapping) < 0) {
            pthread_mutex_unlock(&client->lock);
            LOG_INFO("the RAM tier is pinned, so transfers now run at full speed");
            pthread_mutex_lock(&client->lock);
        }
    }
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

static void unmap(kvf_client *client)
{
    struct mapping *mapping = &client->mapping;
    pthread_mutex_lock(&client->lock);
    uint8_t *memory = mapping->memory;
    _Atomic uint8_t *slabs = mapping->slabs;
    uint32_t slab_count = mapping->slab_count;
    mapping->memory = NULL;
    mapping->slabs = NULL;
    mapping->slab_count = 0;
    pthread_mutex_unlock(&client->lock);
    for (uint32_t slab = 0; slab < slab_count; slab++) {
        if (slabs[slab] == SLAB_PINNED) {
            mapping->cuda->unpin(mapping->device, memory + slab * mapping->slab_bytes);
        }
    }
    munmap(memory, mapping->size_bytes);
    free((void *)slabs);
}

kvf_status mapping_attach(kvf_client *client, int pool_fd, const struct hello_reply *hello)
{
    struct stat file;
    if (fstat(pool_fd, &file) != 0 || (uint64_t)file.st_size != hello->pool_bytes ||
        hello->slab_bytes < MIB) {
        return FAIL(KVF_IO_ERROR,
                    "the store's RAM pool did not arrive: is this process out of descriptors?");
    }
    void *memory = shared_memory_map(pool_fd, hello->pool_bytes);
    if (!memory) {
        return FAIL(KVF_NO_MEMORY, "cannot map the store's RAM pool: %s", error_text(errno));
    }

    struct mapping *mapping = &client->mapping;
    uint32_t slab_count = (uint32_t)divide_up(hello->pool_bytes, hello->slab_bytes);
    _Atomic uint8_t *slabs = calloc(slab_count, sizeof *slabs);
    pthread_mutex_lock(&client->lock);
    mapping->memory = memory;
    mapping->size_bytes = hello->pool_bytes;
    mapping->slab_bytes = hello->slab_bytes;
    mapping->compresses = hello->compresses;
    mapping->slabs = slabs;
    mapping->slab_count = slabs ? slab_count : 0;
    mapping->wanted_slab = 0;
    mapping->detaching = false;
    pthread_mutex_unlock(&client->lock);
    kvf_status status =
        slabs ? thread_start(&mapping->pinner, "kvf-pinner", run_pinner, client) : FAIL_NO_MEMORY();
    if (status != KVF_OK) {
        unmap(client);
    }
    return status;
}

void mapping_detach(kvf_client *client)
{
    struct mapping *mapping = &client->mapping;
    if (!mapping->memory) {
        return;
    }
    pthread_mutex_lock(&client->lock);
    mapping->detaching = true;
    pthread_cond_signal(&mapping->has_work);
    pthread_mutex_unlock(&client->lock);
    pthread_join(mapping->pinner, NULL);
    unmap(client);
}

void mapping_prepare_for(struct mapping *mapping, const struct kv_cuda *cuda, int device)
{
    if (!mapping->cuda) {
        mapping->goal = cuda ? SLAB_PINNED : SLAB_POPULATED;
        mapping->cuda = cuda;
        mapping->device = device;
        pthread_cond_signal(&mapping->has_work);
    }
}

uint64_t mapping_generation(const struct mapping *mapping)
{
    return ((const struct pool_board *)mapping->memory)->generation;
}

bool mapping_is_ready(const struct mapping *mapping)
{
    return next_slab(mapping) < 0;
}

bool mapping_is_pinned(struct mapping *mapping, uint64_t offset)
{
    uint32_t slab = (uint32_t)(offset / mapping->slab_bytes);
    if (mapping->slabs[slab] < SLAB_PINNED) {
        mapping->wanted_slab = slab;
    }
    return mapping->slabs[slab] == SLAB_PINNED;
}
