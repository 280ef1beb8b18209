#include "engine/tokenizer/post_processor.h"

#include "base/status.h"
#include "engine/tokenizer/fields.h"

static kvf_status add_id(struct buffer *ids, const json_t *value, uint32_t id_limit)
{
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    if (number < 0 || number >= id_limit) {
        return FAIL(KVF_CORRUPT, "the post-processor adds an id that is not in the vocabulary");
    }
    uint32_t id = (uint32_t)number;
    BUFFER_PUSH(ids, id);
    return ids->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

static kvf_status add_special(struct buffer *ids, const json_t *object, const json_t *item,
                              uint32_t id_limit)
{
    struct span name = span_of_json(setting(setting(item, "SpecialToken"), "id"));
    const json_t *list = setting(setting(setting(object, "special_tokens"), name.text), "ids");
    if (!json_is_array(list)) {
        return FAIL(KVF_CORRUPT, "TemplateProcessing has no ids for \"%.*s\"", SPAN_SHOWN(name));
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        TRY(add_id(ids, json_array_get(list, i), id_limit));
    }
    return KVF_OK;
}

static kvf_status read_template(struct post_processor *processor, const json_t *object,
                                uint32_t id_limit)
{
    json_t *items = NULL;
    TRY(field_list(object, "single", &items));
    size_t text_count = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (field_is(setting(item, "Sequence"), "id", "A")) {
            text_count++;
        } else {
            struct buffer *ids = text_count == 0 ? &processor->before : &processor->after;
            TRY(add_special(ids, object, item, id_limit));
        }
    }
    if (text_count != 1) {
        return FAIL(KVF_UNSUPPORTED, "TemplateProcessing is supported only with $A once");
    }
    return KVF_OK;
}

kvf_status post_processor_read(struct post_processor *processor, const json_t *object,
                               uint32_t id_limit)
{
    if (!object || field_is(object, "type", "ByteLevel")) { // which only moves offsets
        return KVF_OK;
    }
    if (field_is(object, "type", "Sequence")) {
        json_t *list = NULL;
        TRY(field_list(object, "processors", &list));
        for (size_t i = 0; i < json_array_size(list); i++) {
            TRY(post_processor_read(processor, json_array_get(list, i), id_limit));
        }
        return KVF_OK;
    }
    if (processor->before.size > 0 || processor->after.size > 0) {
        return refuse_type(object, "second post-processor");
    }
    if (field_is(object, "type", "TemplateProcessing")) {
        return read_template(processor, object, id_limit);
    }
    if (field_is(object, "type", "RobertaProcessing")) {
        TRY(add_id(&processor->before, json_array_get(setting(object, "cls"), 1), id_limit));
        return add_id(&processor->after, json_array_get(setting(object, "sep"), 1), id_limit);
    }
    return refuse_type(object, "post-processor");
}

void post_processor_free(struct post_processor *processor)
{
    buffer_free(&processor->before);
    buffer_free(&processor->after);
}
