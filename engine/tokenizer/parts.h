// What a tokenizer is made of, in the order that a text meets it.
#ifndef KVFERRY_ENGINE_TOKENIZER_PARTS_H
#define KVFERRY_ENGINE_TOKENIZER_PARTS_H

#include "engine/tokenizer/added.h"
#include "engine/tokenizer/bpe.h"
#include "engine/tokenizer/decoder.h"
#include "engine/tokenizer/post_processor.h"
#include "engine/tokenizer/steps.h"

struct tokenizer {
    struct added_tokens added;
    struct steps normalizer;
    struct steps pre_tokenizer;
    struct bpe model;
    struct post_processor post_processor;
    struct decoder decoder;
};

#endif
