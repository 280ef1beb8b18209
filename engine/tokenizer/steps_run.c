#include "base/status.h"
#include "engine/tokenizer/byte_level.h"
#include "engine/tokenizer/steps.h"

// A split sees its text as stretches, each a match or a gap, and joins some of them into pieces.
struct splitter {
    struct steps_run *run;
    size_t index;
    struct span text;
    bool opens_text;
    size_t start; // of the piece being gathered
    size_t end;
    bool ends_in_match;
};

static kvf_status run_from(struct steps_run *run, size_t index, struct span text, bool opens_text);

static bool joins(enum split_behavior behavior, bool follows_match, bool is_match)
{
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return is_match && !follows_match;
    case SPLIT_MERGED_WITH_NEXT:
        return follows_match && !is_match;
    case SPLIT_CONTIGUOUS:
        return is_match == follows_match;
    default:
        return false;
    }
}

static kvf_status pass_piece_on(struct splitter *splitter)
{
    size_t start = splitter->start;
    splitter->start = splitter->end;
    return run_from(splitter->run, splitter->index + 1,
                    span_part(splitter->text, start, splitter->end),
                    splitter->opens_text && start == 0);
}

static kvf_status add_stretch(struct splitter *splitter, size_t end, bool is_found)
{
    const struct step *step = &splitter->run->steps->items[splitter->index];
    bool is_match = is_found != step->inverts;
    if (!joins(step->behavior, splitter->ends_in_match, is_match)) {
        TRY(pass_piece_on(splitter));
    }
    if (is_match && step->behavior == SPLIT_REMOVED) {
        splitter->start = end;
    }
    splitter->end = end;
    splitter->ends_in_match = is_match;
    return KVF_OK;
}

static kvf_status split(struct steps_run *run, size_t index, struct span text, bool opens_text)
{
    struct splitter splitter = {.run = run, .index = index, .text = text, .opens_text = opens_text};
    struct search *search = &run->searches[index];
    TRY(search_begin(search, &run->steps->items[index].pattern, text));
    kvf_status status = KVF_OK;
    while ((status = search_next(search)) == KVF_OK) {
        if (search->start > splitter.end) {
            TRY(add_stretch(&splitter, search->start, false));
        }
        TRY(add_stretch(&splitter, search->end, true));
    }
    if (status != KVF_MISS) {
        return status;
    }
    if (splitter.end < text.size) {
        TRY(add_stretch(&splitter, text.size, false));
    }
    return pass_piece_on(&splitter);
}

static kvf_status replace(const struct step *step, struct search *search, struct span text,
                          struct buffer *out)
{
    TRY(search_begin(search, &step->pattern, text));
    size_t copied = 0;
    kvf_status status = KVF_OK;
    while ((status = search_next(search)) == KVF_OK) {
        buffer_append(out, text.text + copied, search->start - copied);
        buffer_append(out, step->text.data, step->text.size);
        copied = search->end;
    }
    buffer_append(out, text.text + copied, text.size - copied);
    return status == KVF_MISS ? KVF_OK : status;
}

static void prepend(const struct step *step, struct span text, bool opens_text, struct buffer *out)
{
    struct span prefix = span_of_buffer(&step->text);
    bool is_absent = !span_starts_with(text, prefix);
    if (step->kind == STEP_PREPEND ||
        (is_absent && (step->kind == STEP_ENSURE_PREFIX || opens_text))) {
        buffer_append(out, prefix.text, prefix.size);
    }
    buffer_append(out, text.text, text.size);
}

static kvf_status run_from(struct steps_run *run, size_t index, struct span text, bool opens_text)
{
    if (text.size == 0) {
        return KVF_OK;
    }
    if (index == run->steps->count) {
        return run->handle(run->context, text, opens_text);
    }
    const struct step *step = &run->steps->items[index];
    struct buffer *out = &run->rewritten[index];
    buffer_clear(out);
    switch (step->kind) {
    case STEP_SPLIT:
        return split(run, index, text, opens_text);
    case STEP_NFC:
        unicode_append_nfc(text, out);
        break;
    case STEP_REPLACE:
        TRY(replace(step, &run->searches[index], text, out));
        break;
    case STEP_PREPEND:
    case STEP_ENSURE_PREFIX:
    case STEP_ENSURE_OPENING:
        prepend(step, text, opens_text, out);
        break;
    case STEP_BYTE_LEVEL:
        byte_level_spell(text, out);
        break;
    }
    if (out->failed) {
        return FAIL_NO_MEMORY();
    }
    return run_from(run, index + 1, span_of_buffer(out), opens_text);
}

kvf_status steps_run(struct steps_run *run, struct span text, bool opens_text)
{
    return run_from(run, 0, text, opens_text);
}

void steps_run_free(struct steps_run *run)
{
    for (size_t i = 0; i < run->steps->count; i++) {
        buffer_free(&run->rewritten[i]);
        search_free(&run->searches[i]);
    }
}
