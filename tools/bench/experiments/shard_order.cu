// Compares orders of bytes in the RAM pool for loads of a few layers of unequal (compressed)
// shards. docs/performance.md has the result.
// Build it with CUDA 13: nvcc -O2 -arch=sm_90 shard_order.cu
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <vector>

#include <cuda_runtime.h>

namespace
{

constexpr size_t SHARDS = 256;
constexpr size_t LAYERS = 32;
constexpr size_t HEADS = 8;
constexpr size_t RAW_CELL_BYTES = 128 << 10;
constexpr size_t POOL_BYTES = SHARDS * LAYERS * RAW_CELL_BYTES;

void check(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

struct Bench {
    char *host = nullptr;
    char *device = nullptr;
    cudaStream_t stream = nullptr;
    size_t cell_bytes[SHARDS][LAYERS] = {};
    size_t total_bytes = 0;

    // Pool offsets when `together` shards are interleaved layer by layer; 1 is shard-major.
    std::vector<size_t> place(size_t together) const
    {
        std::vector<size_t> offsets(SHARDS * LAYERS);
        size_t next = 0;
        for (size_t first = 0; first < SHARDS; first += together) {
            for (size_t layer = 0; layer < LAYERS; layer++) {
                for (size_t shard = first; shard < first + together; shard++) {
                    offsets[shard * LAYERS + layer] = next;
                    next += cell_bytes[shard][layer];
                }
            }
        }
        return offsets;
    }

    void copy_batched(const std::vector<size_t> &offsets, size_t together, size_t layers) const
    {
        cudaMemcpyAttributes attributes = {};
        attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
        size_t attribute_start = 0;
        for (size_t layer = 0; layer < LAYERS; layer += layers) {
            std::vector<void *> targets;
            std::vector<const void *> sources;
            std::vector<size_t> sizes;
            for (size_t first = 0; first < SHARDS; first += together) {
                size_t last_shard = first + together - 1;
                size_t last_layer = layer + layers - 1;
                size_t begin = offsets[first * LAYERS + layer];
                size_t end = offsets[last_shard * LAYERS + last_layer];
                targets.push_back(device + begin);
                sources.push_back(host + begin);
                sizes.push_back(end + cell_bytes[last_shard][last_layer] - begin);
            }
            check(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(),
                                       &attributes, &attribute_start, 1, stream));
        }
    }

    // Every cell padded to the largest, so that a range of layers is one 2-D copy.
    void copy_padded(size_t layers) const
    {
        size_t pitch = *std::max_element(&cell_bytes[0][0], &cell_bytes[0][0] + SHARDS * LAYERS);
        for (size_t layer = 0; layer < LAYERS; layer += layers) {
            check(cudaMemcpy2DAsync(device, layers * pitch, host + layer * pitch, LAYERS * pitch,
                                    layers * pitch, SHARDS, cudaMemcpyHostToDevice, stream));
        }
    }

    // Useful GB/s: the median of seven runs.
    double rate(const std::function<void()> &copy) const
    {
        std::vector<double> seconds;
        for (int run = 0; run < 7; run++) {
            auto start = std::chrono::steady_clock::now();
            copy();
            check(cudaStreamSynchronize(stream));
            std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
            seconds.push_back(took.count());
        }
        std::sort(seconds.begin(), seconds.end());
        return static_cast<double>(total_bytes) / seconds[seconds.size() / 2] / 1e9;
    }
};

} // namespace

int main()
{
    static Bench bench;
    check(cudaMallocHost(&bench.host, POOL_BYTES));
    check(cudaMalloc(&bench.device, POOL_BYTES));
    check(cudaStreamCreate(&bench.stream));
    std::mt19937 random(1);
    std::uniform_real_distribution<double> share(0.66, 0.78);
    for (auto &shard : bench.cell_bytes) {
        for (size_t &bytes : shard) {
            bytes = static_cast<size_t>(RAW_CELL_BYTES * share(random)) / 256 * 256;
            bench.total_bytes += bytes;
        }
    }
    std::vector<size_t> by_shard = bench.place(1);
    std::vector<size_t> by_layer = bench.place(HEADS);
    printf("one contiguous copy: %.1f GB/s\n",
           bench.rate([&] { bench.copy_batched(bench.place(SHARDS), SHARDS, LAYERS); }));
    printf("layers a load  shard-major  8 heads interleaved  padded, 2-D\n");
    for (size_t layers = 1; layers <= LAYERS; layers *= 2) {
        printf("%13zu  %11.1f  %19.1f  %11.1f\n", layers,
               bench.rate([&] { bench.copy_batched(by_shard, 1, layers); }),
               bench.rate([&] { bench.copy_batched(by_layer, HEADS, layers); }),
               bench.rate([&] { bench.copy_padded(layers); }));
    }
    return 0;
}
