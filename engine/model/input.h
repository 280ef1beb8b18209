// A step's input, which goes to the device in one copy and to the other ranks as it is.
#ifndef KVFERRY_ENGINE_MODEL_INPUT_H
#define KVFERRY_ENGINE_MODEL_INPUT_H

#include "engine/model/draws.h"
#include "engine/model/pass.h"
#include "engine/scheduler/scheduler.h"

// A step as every rank runs it: this, and `input_bytes` of input.
struct packed_step {
    struct batch batch; // its counts
    uint32_t draw_count;
    uint32_t draw_places; // that the input has room for
    uint64_t input_bytes;
    uint64_t load_id; // of the joint transfer whose layers it awaits, or 0
    struct far_sequence far;
    bool has_graph;
};

// Where the parts of an input begin. That depends on the counts alone, as graphs need. Each table
// has its own rows and sequences, which come first.
struct sections {
    uint64_t sequences; // within a table's part
    uint64_t table_bytes;
    uint64_t draws;
    uint64_t draw_rows;
    uint64_t blocks;
};

struct sections input_sections(const struct cache_shape *shape, const struct packed_step *step);
uint64_t input_most_bytes(const struct cache_shape *shape, const struct device_params *limits,
                          uint32_t max_model_len);

// The batch of each table, for an input that lies there.
void input_batches(const struct cache_shape *shape, const struct packed_step *step,
                   const char *input, struct batch *batches);

// A step that is to replay a graph is padded to `graph_rows`; for any other that is 0.
struct packed_step input_pack(const struct cache_shape *shape, const struct schedule *step,
                              uint32_t graph_rows, struct change_list *changes, char *input);

// Steps that write no KV: of padding alone, and of one prompt that lies all in the first block.
struct packed_step input_pack_padding(const struct cache_shape *shape, uint32_t row_count,
                                      char *input);
struct packed_step input_pack_prompt(const struct cache_shape *shape, uint32_t row_count,
                                     char *input);

#endif
