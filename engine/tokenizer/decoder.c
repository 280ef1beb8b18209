#include "engine/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/status.h"
#include "engine/tokenizer/byte_level.h"
#include "engine/tokenizer/fields.h"

// A token's bytes do not depend on its neighbours only if the decoders come in this order.
enum stage {
    STAGE_NONE,
    STAGE_REPLACE,
    STAGE_BYTE_FALLBACK,
    STAGE_FUSE,
    STAGE_STRIP,
    STAGE_BYTE_LEVEL, // which stands alone
};

struct recipe {
    struct decoder *decoder;
    enum stage stage;
    struct span replaced; // empty for nothing
    struct span replacement;
    bool has_byte_fallback;
    bool drops_opening_marks; // in the first token, what is replaced just goes
    bool strips_opening_space;
};

static kvf_status advance(struct recipe *recipe, const json_t *object, enum stage stage)
{
    bool fits = stage == STAGE_BYTE_LEVEL ? recipe->stage == STAGE_NONE
                : stage == STAGE_STRIP    ? recipe->stage == STAGE_FUSE
                                          : recipe->stage < stage;
    if (!fits) {
        return FAIL(KVF_UNSUPPORTED, "the decoder %s is not supported at its place in the Sequence",
                    span_of_json(setting(object, "type")).text);
    }
    recipe->stage = stage;
    return KVF_OK;
}

static kvf_status read_replace(struct recipe *recipe, const json_t *object)
{
    recipe->replaced = span_of_json(setting(setting(object, "pattern"), "String"));
    if (recipe->replaced.size == 0) {
        return FAIL(KVF_UNSUPPORTED, "the decoder Replace is supported only with a String pattern");
    }
    TRY(field_text(object, "content", &recipe->replacement));
    return advance(recipe, object, STAGE_REPLACE);
}

static kvf_status read_metaspace(struct recipe *recipe, const json_t *object)
{
    bool adds_space = true;
    TRY(setting_switch(object, "add_prefix_space", &adds_space));
    TRY(field_text(object, "replacement", &recipe->replaced));
    recipe->replacement = span_of_string(" ");
    recipe->drops_opening_marks = adds_space && !field_is(object, "prepend_scheme", "never");
    return advance(recipe, object, STAGE_REPLACE);
}

static kvf_status read_strip(struct recipe *recipe, const json_t *object)
{
    double start = json_number_value(setting(object, "start"));
    if (!field_is(object, "content", " ") || (start != 0 && start != 1) ||
        json_number_value(setting(object, "stop")) != 0 || recipe->drops_opening_marks) {
        return FAIL(KVF_UNSUPPORTED, "the decoder Strip is supported only for one leading space");
    }
    recipe->strips_opening_space = start == 1;
    return advance(recipe, object, STAGE_STRIP);
}

static kvf_status read_recipe(struct recipe *recipe, const json_t *object)
{
    if (field_is(object, "type", "Sequence")) {
        json_t *list = NULL;
        TRY(field_list(object, "decoders", &list));
        for (size_t i = 0; i < json_array_size(list); i++) {
            TRY(read_recipe(recipe, json_array_get(list, i)));
        }
        return KVF_OK;
    }
    if (field_is(object, "type", "ByteLevel")) {
        recipe->decoder->is_byte_level = true;
        return advance(recipe, object, STAGE_BYTE_LEVEL);
    }
    if (field_is(object, "type", "Replace")) {
        return read_replace(recipe, object);
    }
    if (field_is(object, "type", "Metaspace")) {
        return read_metaspace(recipe, object);
    }
    if (field_is(object, "type", "ByteFallback")) {
        recipe->has_byte_fallback = true;
        return advance(recipe, object, STAGE_BYTE_FALLBACK);
    }
    if (field_is(object, "type", "Fuse")) {
        return advance(recipe, object, STAGE_FUSE);
    }
    if (field_is(object, "type", "Strip")) {
        return read_strip(recipe, object);
    }
    return refuse_type(object, "decoder");
}

static bool spells_byte(struct span spelling)
{
    const char *text = spelling.text;
    return spelling.size == strlen("<0x00>") && memcmp(text, "<0x", 3) == 0 &&
           isxdigit((uint8_t)text[3]) && isxdigit((uint8_t)text[4]) && text[5] == '>';
}

static void append_replaced(struct span rest, struct span replaced, struct span replacement,
                            struct buffer *bytes)
{
    const char *found = NULL;
    while (replaced.size > 0 &&
           (found = memmem(rest.text, rest.size, replaced.text, replaced.size))) {
        buffer_append(bytes, rest.text, found - rest.text);
        buffer_append(bytes, replacement.text, replacement.size);
        rest = span_part(rest, found - rest.text + replaced.size, rest.size);
    }
    buffer_append(bytes, rest.text, rest.size);
}

static struct extent add_bytes(const struct recipe *recipe, struct span spelling,
                               struct span replacement)
{
    struct buffer *bytes = &recipe->decoder->bytes;
    size_t start = bytes->size;
    if (recipe->decoder->is_byte_level) {
        byte_level_read(spelling, bytes);
    } else if (recipe->has_byte_fallback && spells_byte(spelling)) {
        uint8_t byte = (uint8_t)strtoul(spelling.text + strlen("<0x"), NULL, 16);
        BUFFER_PUSH(bytes, byte);
    } else {
        append_replaced(spelling, recipe->replaced, replacement, bytes);
    }
    bytes->failed |= bytes->size > UINT32_MAX;
    return bytes->failed ? (struct extent){0}
                         : (struct extent){(uint32_t)start, (uint32_t)bytes->size};
}

static void set_token(const struct recipe *recipe, uint32_t id, struct span spelling,
                      bool is_special)
{
    struct extent within = add_bytes(recipe, spelling, recipe->replacement);
    struct extent opening =
        recipe->drops_opening_marks ? add_bytes(recipe, spelling, span_of_string("")) : within;
    struct span bytes = decoder_bytes(recipe->decoder, opening);
    opening.start += recipe->strips_opening_space && bytes.size > 0 && bytes.text[0] == ' ';
    recipe->decoder->tokens[id] = (struct decoded_token){
        .within_text = within,
        .opening_text = opening,
        .exists = true,
        .is_special = is_special,
    };
}

kvf_status decoder_read(struct decoder *decoder, const json_t *object,
                        const struct vocabulary *vocabulary, const struct added_tokens *added)
{
    if (!object) {
        return FAIL(KVF_UNSUPPORTED, "a tokenizer without a decoder is not supported");
    }
    struct recipe recipe = {.decoder = decoder};
    TRY(read_recipe(&recipe, object));
    decoder->size = MAX(vocabulary->size, vocabulary->count + added->new_count);
    decoder->tokens = calloc(decoder->size, sizeof *decoder->tokens);
    if (!decoder->tokens) {
        return FAIL_NO_MEMORY();
    }
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        if (vocabulary->spellings[id].text) {
            set_token(&recipe, id, vocabulary->spellings[id], false);
        }
    }
    const struct added_token *tokens = added->tokens.data;
    for (size_t i = 0; i < BUFFER_COUNT(added->tokens, struct added_token); i++) {
        set_token(&recipe, tokens[i].id, span_of_buffer(&tokens[i].sought), tokens[i].is_special);
    }
    return decoder->bytes.failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void decoder_free(struct decoder *decoder)
{
    free(decoder->tokens);
    buffer_free(&decoder->bytes);
}
