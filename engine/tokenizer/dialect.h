// tokenizer.json's regular expressions are Oniguruma's, and we run PCRE2.
#ifndef KVFERRY_ENGINE_TOKENIZER_DIALECT_H
#define KVFERRY_ENGINE_TOKENIZER_DIALECT_H

#include "engine/tokenizer/unicode.h"
#include "kvferry.h"

// Appends an expression with the same meaning. A construct that the two read differently, or may,
// is KVF_UNSUPPORTED.
kvf_status dialect_translate(struct span expression, struct buffer *translated);

#endif
