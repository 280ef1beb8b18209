// What a step looks for: a fixed string or a regular expression.
#ifndef KVFERRY_ENGINE_TOKENIZER_PATTERN_H
#define KVFERRY_ENGINE_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "engine/tokenizer/unicode.h"
#include "kvferry.h"

// Starts as {0}. Once made, any number of threads may search with it.
struct pattern {
    struct buffer literal;
    pcre2_code *code; // NULL for a literal
    pcre2_match_context *limits;
    bool has_machine_code;
};

kvf_status pattern_from_literal(struct pattern *pattern, struct span literal);
kvf_status pattern_from_regex(struct pattern *pattern, struct span expression);
void pattern_free(struct pattern *pattern);

// One thread's walk over the matches in a text. Starts as {0}, and keeps its memory between texts.
struct search {
    size_t start; // of the match last found
    size_t end;

    const struct pattern *pattern;
    struct span subject;
    bool has_matched;
    struct buffer stand_ins;
    pcre2_match_data *match;
};

kvf_status search_begin(struct search *search, const struct pattern *pattern, struct span text);

// KVF_MISS after the last match.
kvf_status search_next(struct search *search);
void search_free(struct search *search);

#endif
