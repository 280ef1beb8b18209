// The special tokens that go around a text.
#ifndef KVFERRY_ENGINE_TOKENIZER_POST_PROCESSOR_H
#define KVFERRY_ENGINE_TOKENIZER_POST_PROCESSOR_H

#include <jansson.h>

#include "base/buffer.h"
#include "kvferry.h"

struct post_processor {
    struct buffer before; // uint32_t ids
    struct buffer after;
};

// Fills a zeroed structure with ids below `id_limit`. `object` may be NULL. Free the structure
// whatever is returned.
kvf_status post_processor_read(struct post_processor *processor, const json_t *object,
                               uint32_t id_limit);
void post_processor_free(struct post_processor *processor);

#endif
