// Small tokenizer.json files, of the two kinds that checkpoints have.
#ifndef KVFERRY_TESTS_FUZZ_SUPPORT_TOKENIZERS_H
#define KVFERRY_TESTS_FUZZ_SUPPORT_TOKENIZERS_H

#include "base/buffer.h"

// Each appends a file. `steps` is members of its top object, as append_quoted takes them.
// The tokens <s> and </s> are 0 and 1.
void append_byte_level_tokenizer(struct buffer *json, const char *steps);
void append_fallback_tokenizer(struct buffer *json, const char *steps);

#endif
