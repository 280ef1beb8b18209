// A trace's lines, one to a part, and the caches that replay it.
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"
#include "tools/replay/caches.h"

enum {
    BLOCK_TOKENS = 4
};

static void replay(const struct trace *trace, uint64_t capacity)
{
    uint64_t best = 0;
    ASSERT(replay_optimal(trace, capacity, &best) == KVF_OK);
    ASSERT(trace_hit_rate(trace, best) <= 1);
    for (int learns = 0; learns < 2; learns++) {
        uint64_t hit_count = 0;
        ASSERT(replay_online(trace, capacity, learns, &hit_count) == KVF_OK);
        ASSERT(hit_count <= best);
    }
}

static bool run(struct input input)
{
    char *lines = text_of(input);
    for (size_t i = 0; i < input.size; i++) {
        lines[i] = (char)(input.bytes[i] == PART_SEPARATOR ? '\n' : lines[i]);
    }
    write_scratch_file("trace", (struct input){(uint8_t *)lines, input.size});
    free(lines);
    struct trace trace;
    bool is_sound = is_accepted(trace_read(scratch_path("trace").text, BLOCK_TOKENS, &trace));
    if (is_sound) {
        replay(&trace, 1 + input.size % 8);
    }
    trace_free(&trace);
    return is_sound;
}

static void sow(void)
{
    SEED(ACCEPTED, "\xef\xbb\xbf{'timestamp': 0, 'input_length': 13, 'hash_ids': [1, 2, 3, 4]}",
         "{'input_length': 8, 'hash_ids': [1, 5]}\r", " ", "{'input_length': 0, 'hash_ids': []}",
         "{'input_length': 20, 'hash_ids': [6, 7, 8, 9, -1]}",
         "{'input_length': 16, 'hash_ids': [1, 2, 3, 9]}");
    SEED(ACCEPTED, "{'input_length': 3, 'hash_ids': [1]}");
    SEED(REFUSED, "{'input_length': 4294967295, 'hash_ids': [1]}");
}

const struct fuzz_target trace_target = {"trace", run, sow, .takes_json = true};
