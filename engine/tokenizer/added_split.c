#include "base/status.h"
#include "engine/tokenizer/added.h"

// Among tokens that agree in their first `depth` bytes, the first whose next is `byte` or above.
static size_t first_from(const struct added_token *const *tokens, size_t low, size_t high,
                         size_t depth, int byte)
{
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct buffer *sought = &tokens[middle]->sought;
        if (sought->size <= depth || ((const uint8_t *)sought->data)[depth] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static const struct added_token *longest_at(const struct added_index *index, struct span text)
{
    const struct added_token *const *tokens = index->tokens.data;
    const struct added_token *longest = NULL;
    size_t low = 0;
    size_t high = BUFFER_COUNT(index->tokens, struct added_token *);
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        int byte = (uint8_t)text.text[depth];
        low = first_from(tokens, low, high, depth, byte);
        high = first_from(tokens, low, high, depth, byte + 1);
        if (low < high && tokens[low]->sought.size == depth + 1) {
            longest = tokens[low];
        }
    }
    return longest;
}

static int32_t code_before(struct span text, size_t offset)
{
    return utf8_read(text.text + utf8_previous(text.text, offset));
}

static bool touches_word(struct span text, size_t start, size_t end)
{
    return (start > 0 && unicode_is_word(code_before(text, start))) ||
           (end < text.size && unicode_is_word(utf8_read(text.text + end)));
}

static size_t start_of_spaces(struct span text, size_t offset, size_t floor)
{
    while (offset > floor && unicode_is_space(code_before(text, offset))) {
        offset = utf8_previous(text.text, offset);
    }
    return MAX(offset, floor);
}

static size_t end_of_spaces(struct span text, size_t offset)
{
    while (offset < text.size && unicode_is_space(utf8_read(text.text + offset))) {
        offset += utf8_size(text.text[offset]);
    }
    return offset;
}

kvf_status added_split(const struct added_index *index, struct span text, bool opens_text,
                       struct buffer *tokens, piece_handler *handle, void *context)
{
    size_t done = 0;
    size_t spaces_end = 0; // of the last run stripped, so that no run is walked twice
    for (size_t at = 0; at < text.size;) {
        const struct added_token *token = NULL;
        if (index->is_first_byte[(uint8_t)text.text[at]]) {
            token = longest_at(index, span_part(text, at, text.size));
        }
        size_t start = at;
        // As in the package, the search goes on within any white space that the token strips.
        at += token ? token->sought.size : 1;
        if (!token || (token->is_single_word && touches_word(text, start, at))) {
            continue;
        }
        if (token->strips_left) {
            start = start_of_spaces(text, start, done);
        }
        if (token->strips_right) {
            spaces_end = end_of_spaces(text, MAX(at, spaces_end));
        }
        if (done < start) {
            TRY(handle(context, span_part(text, done, start), opens_text && done == 0));
        }
        done = token->strips_right ? spaces_end : at;
        if (start < done) {
            BUFFER_PUSH(tokens, token->id);
        }
    }
    if (done == text.size) {
        return KVF_OK;
    }
    return handle(context, span_part(text, done, text.size), opens_text && done == 0);
}
