// A text, tokenizer.json and tokenizer_config.json. The text is encoded and spelled again, and its
// bytes also serve as token ids.
#include <stdlib.h>

#include "engine/tokenizer/tokenizer.h"
#include "engine/tokenizer/unicode.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/support/tokenizers.h"

static void spell(const struct tokenizer *tokenizer, const struct buffer *tokens, bool as_prompt)
{
    struct detokenizer stream = {tokenizer, .keeps_special = as_prompt,
                                 .continues_text = !as_prompt};
    struct buffer text = {0};
    buffer_printf(&text, "%s", "");
    for (size_t i = 0; i < BUFFER_COUNT(*tokens, uint32_t); i++) {
        size_t size_bytes = 0;
        tokenizer_bytes(tokenizer, ((const uint32_t *)tokens->data)[i], &size_bytes);
        detokenizer_push(&stream, ((const uint32_t *)tokens->data)[i], &text);
    }
    detokenizer_finish(&stream, &text);
    ASSERT(utf8_valid_size((struct span){text.data, text.size}) == text.size);
    buffer_free(&text);
}

static bool encode(const struct tokenizer *tokenizer, struct input input)
{
    char *text = text_of(input);
    struct buffer tokens = {0};
    bool is_encoded = is_accepted(tokenizer_encode(tokenizer, text, input.size, true, &tokens));
    for (size_t i = 0; i < BUFFER_COUNT(tokens, uint32_t); i++) {
        ASSERT(((const uint32_t *)tokens.data)[i] < tokenizer_size(tokenizer));
    }
    spell(tokenizer, &tokens, true);
    buffer_clear(&tokens);
    for (size_t i = 0; i < input.size; i++) {
        uint32_t token = input.bytes[i] % (tokenizer_size(tokenizer) + 1);
        BUFFER_PUSH(&tokens, token);
    }
    spell(tokenizer, &tokens, false);
    uint32_t found = 0;
    ASSERT(!tokenizer_find(tokenizer, text, &found) || found < tokenizer_size(tokenizer));
    buffer_free(&tokens);
    free(text);
    return is_encoded;
}

static bool run(struct input input)
{
    struct input text = take_part(&input);
    write_scratch_file("tokenizer.json", take_part(&input));
    write_scratch_file("tokenizer_config.json", take_part(&input));
    write_scratch_file("special_tokens_map.json", take_part(&input));
    struct tokenizer *tokenizer = NULL;
    bool is_sound =
        is_accepted(tokenizer_open(scratch_folder(), &tokenizer)) && encode(tokenizer, text);
    tokenizer_close(tokenizer);
    return is_sound;
}

static void sow_with(void (*append)(struct buffer *, const char *), const char *steps,
                     const char *config)
{
    struct buffer seed = {0};
    append_quoted(&seed, "<s>the  ferry`s word, aaaaa 12345 </s> cafe\xcc\x81\xcc\xa3 é\r\n"
                         "\xe1\x84\x80\xe1\x85\xa1\xe1\x86\xa8 渡船 😀 <x>sword▁\xff");
    append(&seed, steps);
    append_quoted(&seed, "\xff");
    append_quoted(&seed, config);
    seed_buffer(ACCEPTED, &seed);
}

static void sow_byte_level(void)
{
    sow_with(append_byte_level_tokenizer,
             "'normalizer': {'type': 'NFC'}, 'pre_tokenizer': {'type': 'Sequence', 'pretokenizers':"
             "[{'type': 'Split', 'behavior': 'Isolated', 'invert': false, 'pattern': {'Regex':"
             "'(?i:`s|`t)|[^\\\\r\\\\n\\\\p{L}]?\\\\p{L}+|\\\\p{N}{1,3}|\\\\s+(?!\\\\S)|\\\\s+'}},"
             "{'type': 'ByteLevel', 'add_prefix_space': false, 'use_regex': false}]},"
             "'post_processor': {'type': 'RobertaProcessing', 'cls': ['<s>', 0], 'sep': ['', 1]}",
             "{'added_tokens_decoder': {'268': {'content': '<x>', 'special': false}}}");
    sow_with(append_byte_level_tokenizer,
             "'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'Digits',"
             "'individual_digits': true}, {'type': 'ByteLevel', 'add_prefix_space': true}]}",
             "");
}

#define DECODER                                                                                      \
    "'decoder': {'type': 'Sequence', 'decoders': [{'type': 'Replace', 'pattern': {'String': '▁'}," \
    "'content': ' '}, {'type': 'ByteFallback'}, {'type': 'Fuse'},"                                   \
    "{'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]}"

static void sow(void)
{
    sow_byte_level();
    sow_with(append_fallback_tokenizer,
             DECODER ", 'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'},"
                     "{'type': 'Prepend', 'prepend': '▁'}, {'type': 'Replace', 'pattern':"
                     "{'String': ' '}, 'content': '▁'}]}, 'post_processor': {'type': 'Sequence',"
                     "'processors': [{'type': 'TemplateProcessing', 'single': [{'SpecialToken':"
                     "{'id': '<s>'}}, {'Sequence': {'id': 'A'}}], 'special_tokens':"
                     "{'<s>': {'ids': [0]}}}]}",
             "{'bos_token': '<s>', 'extra_special_tokens': {'a': '<y>'}}\xff"
             "{'pad_token': {'content': '<x>'}}");
    sow_with(append_fallback_tokenizer,
             DECODER
             ", 'pre_tokenizer': {'type': 'Split', 'behavior': 'MergedWithPrevious',"
             "'pattern': {'Regex': '[a-e\\\\-一-龥]+|\\\\d*?(?:x|\\\\x41)|[^\\\\s\\\\p{P}]'}}",
             "");
    sow_with(append_fallback_tokenizer,
             "'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'first',"
             "'split': true}, 'decoder': {'type': 'Metaspace', 'replacement': '▁'}",
             "{'additional_special_tokens': ['<x>']}");
    sow_with(append_fallback_tokenizer, DECODER,
             "{'tokenizer_class': 'LlamaTokenizer', 'legacy': true, 'add_prefix_space': true}");
}

const struct fuzz_target tokenizer_target = {"tokenizer", run, sow, .takes_json = true};
