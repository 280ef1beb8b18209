// The alphabet of byte-level vocabularies, in which every byte is a visible character.
#ifndef KVFERRY_ENGINE_TOKENIZER_BYTE_LEVEL_H
#define KVFERRY_ENGINE_TOKENIZER_BYTE_LEVEL_H

#include "engine/tokenizer/unicode.h"

void byte_level_spell(struct span bytes, struct buffer *spelling);

// A spelling with any character from outside the alphabet stands for itself.
void byte_level_read(struct span spelling, struct buffer *bytes);

#endif
