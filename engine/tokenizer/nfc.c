// Normalization Form C, from utf8proc's parts: utf8proc_map sorts marks in quadratic time.
#include <stdlib.h>

#include <utf8proc.h>

#include "engine/tokenizer/unicode.h"

enum {
    FIRST_MARK = 0x300,    // a character below this never combines with what precedes it
    MAX_DECOMPOSITION = 4, // characters that one may stand for
    CLASS_SHIFT = 56,      // a mark's sort key is its class, its place and its code
    PLACE_SHIFT = 21,
};

struct range {
    int32_t first;
    int32_t last;
};

// The package normalizes by Unicode 9, so later marks and compositions stay as they are.
// U+11A7 is here because some releases of utf8proc lose it after a Hangul syllable.
static const struct range inert_ranges[] = {
    {0x05c8, 0x05c9},   {0x07fd, 0x07fd},   {0x0897, 0x089f},   {0x08ca, 0x08d3},
    {0x09fe, 0x09fe},   {0x0c3c, 0x0c3c},   {0x0d3b, 0x0d3c},   {0x0eba, 0x0eba},
    {0x11a7, 0x11a7},   {0x1715, 0x1715},   {0x1abf, 0x1af0},   {0x1df6, 0x1dfa},
    {0xa82c, 0xa82c},   {0x105c9, 0x105c9}, {0x105e4, 0x105e4}, {0x10d24, 0x10d27},
    {0x10d69, 0x10d6d}, {0x10eab, 0x10eac}, {0x10ecb, 0x10ecf}, {0x10ef0, 0x10efb},
    {0x10efd, 0x10eff}, {0x10f46, 0x10f50}, {0x10f82, 0x10f85}, {0x11070, 0x11070},
    {0x1133b, 0x1133b}, {0x11383, 0x11383}, {0x11385, 0x11385}, {0x1138e, 0x1138e},
    {0x11391, 0x11391}, {0x113b8, 0x113b8}, {0x113bb, 0x113bb}, {0x113c2, 0x113c2},
    {0x113c5, 0x113c5}, {0x113c7, 0x113c9}, {0x113ce, 0x113d0}, {0x1145e, 0x1145e},
    {0x11839, 0x1183a}, {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193d, 0x1193e},
    {0x11943, 0x11943}, {0x119e0, 0x119e0}, {0x11a34, 0x11a34}, {0x11a47, 0x11a47},
    {0x11a99, 0x11a99}, {0x11d42, 0x11d42}, {0x11d44, 0x11d45}, {0x11d97, 0x11d97},
    {0x11f41, 0x11f42}, {0x1611e, 0x16129}, {0x1612f, 0x1612f}, {0x16d67, 0x16d6a},
    {0x16ff0, 0x16ff1}, {0x1d127, 0x1d128}, {0x1d250, 0x1d252}, {0x1d25b, 0x1d25c},
    {0x1d25f, 0x1d25f}, {0x1d280, 0x1d281}, {0x1e08f, 0x1e08f}, {0x1e130, 0x1e136},
    {0x1e2ae, 0x1e2ae}, {0x1e2ec, 0x1e2ef}, {0x1e4ec, 0x1e4ef}, {0x1e5ee, 0x1e5ef},
    {0x1e6e3, 0x1e6e3}, {0x1e6e6, 0x1e6e6}, {0x1e6ee, 0x1e6ef}, {0x1e6f5, 0x1e6f5},
};

static int compare_with_range(const void *key, const void *element)
{
    int32_t code = *(const int32_t *)key;
    const struct range *range = element;
    return (code > range->last) - (code < range->first);
}

static bool is_inert(int32_t code)
{
    return bsearch(&code, inert_ranges, COUNT_OF(inert_ranges), sizeof *inert_ranges,
                   compare_with_range) != NULL;
}

static uint64_t class_of(int32_t code)
{
    return (uint64_t)utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static bool sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = malloc(count * sizeof *keys);
    if (!keys) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        keys[i] = class_of(marks[i]) << CLASS_SHIFT | i << PLACE_SHIFT | (uint64_t)marks[i];
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        marks[i] = (int32_t)(keys[i] & ((1U << PLACE_SHIFT) - 1));
    }
    free(keys);
    return true;
}

static void decompose(struct span text, struct buffer *codes)
{
    for (size_t at = 0; at < text.size; at += utf8_size(text.text[at])) {
        int32_t parts[MAX_DECOMPOSITION];
        ssize_t count = utf8proc_decompose_char(utf8_read(text.text + at), parts, COUNT_OF(parts),
                                                UTF8PROC_DECOMPOSE, NULL);
        ASSERT(count > 0 && count <= MAX_DECOMPOSITION);
        buffer_append(codes, parts, count * sizeof *parts);
    }
}

static void append_normalized(struct span text, struct buffer *scratch, struct buffer *out)
{
    buffer_clear(scratch);
    decompose(text, scratch);
    int32_t *codes = scratch->data;
    size_t count = BUFFER_COUNT(*scratch, int32_t);
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && class_of(codes[end]) != 0) {
            end++;
        }
        if (end - start > 1 && !sort_marks(codes + start, end - start)) {
            scratch->failed = true;
        }
    }
    buffer_extend(scratch, 1); // utf8proc_reencode works in place, and ends with a NUL
    if (scratch->failed) {
        out->failed = true;
        return;
    }
    ssize_t size =
        utf8proc_reencode(scratch->data, (ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    ASSERT(size >= 0);
    buffer_append(out, scratch->data, size);
}

static bool may_change(const char *character)
{
    int32_t code = utf8_read(character);
    return code >= FIRST_MARK && !is_inert(code);
}

void unicode_append_nfc(struct span text, struct buffer *out)
{
    struct buffer scratch = {0};
    size_t copied = 0;
    for (size_t at = 0; at < text.size;) {
        if (!may_change(text.text + at)) {
            at += utf8_size(text.text[at]);
            continue;
        }
        size_t base = at > 0 ? utf8_previous(text.text, at) : 0;
        size_t start = is_inert(utf8_read(text.text + base)) ? at : base;
        while (at < text.size && may_change(text.text + at)) {
            at += utf8_size(text.text[at]);
        }
        buffer_append(out, text.text + copied, start - copied);
        append_normalized(span_part(text, start, at), &scratch, out);
        copied = at;
    }
    buffer_append(out, text.text + copied, text.size - copied);
    buffer_free(&scratch);
}
