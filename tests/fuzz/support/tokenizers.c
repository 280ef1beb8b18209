#include "tests/fuzz/support/tokenizers.h"

#include "tests/fuzz/fuzz.h"

#define ADDED_TOKENS                                                                               \
    "'added_tokens': [{'id': 0, 'content': '<s>', 'special': true, 'normalized': false},"          \
    "{'id': 1, 'content': '</s>', 'special': true, 'lstrip': true, 'rstrip': true},"               \
    "{'id': 2, 'content': 'word', 'single_word': true, 'normalized': true}]"

enum {
    FIRST_BYTE_ID = 12
};

// Bytes that print stand for themselves, and the others take the characters from U+0100 on.
static void append_alphabet(struct buffer *json)
{
    unsigned next_spare = 0x100;
    for (unsigned byte = 0; byte < 0x100; byte++) {
        bool prints = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        buffer_printf(json, ",\"\\u%04x\":%u", prints ? byte : next_spare++, FIRST_BYTE_ID + byte);
    }
}

void append_byte_level_tokenizer(struct buffer *json, const char *steps)
{
    append_quoted(json, "{" ADDED_TOKENS ", 'decoder': {'type': 'ByteLevel'},");
    append_quoted(json, steps);
    append_quoted(json,
                  ", 'model': {'type': 'BPE', 'ignore_merges': true, 'dropout': null,"
                  "'merges': [['t', 'h'], ['th', 'e'], ['Ġ', 'the'], ['a', 'a'], ['aa', 'aa'],"
                  "['Ã', '©']], 'vocab': {'<s>': 0, '</s>': 1, 'word': 2, 'th': 3, 'the': 4,"
                  "'Ġthe': 5, 'aa': 6, 'aaaa': 7, 'Ã©': 8, 'ferry': 9, 'ĠĠ': 10, '12': 11");
    append_alphabet(json);
    append_quoted(json, "}}}");
}

void append_fallback_tokenizer(struct buffer *json, const char *steps)
{
    append_quoted(json, "{" ADDED_TOKENS ",");
    append_quoted(json, steps);
    append_quoted(json, ", 'model': {'type': 'BPE', 'unk_token': '<unk>', 'fuse_unk': true,"
                        "'byte_fallback': true, 'merges': ['#version: 0.2', 't h', 'th e', '▁ the',"
                        "'a a'], 'vocab': {'<s>': 0, '</s>': 1, 'word': 2, '<unk>': 3, '▁': 4,"
                        "'t': 5, 'h': 6, 'e': 7, 'th': 8, 'the': 9, '▁the': 10, 'a': 11, 'aa': 12,"
                        "'<0xC3>': 13, '<0xA9>': 14, '<0x0A>': 15, '<0xF0>': 16}}}");
}
