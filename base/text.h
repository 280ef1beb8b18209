// Reading and writing values for people.
#ifndef KVFERRY_BASE_TEXT_H
#define KVFERRY_BASE_TEXT_H

#include "kvferry.h"

struct size_text {
    char text[24];
};

// "1.5 GiB". Returned by value, so `format_size(n).text` can stand in a printf.
struct size_text format_size(uint64_t bytes);

// Takes 4096, 8G, 8GiB, "1.5 t" (powers of 1024) and 8GB (powers of 1000).
kvf_status parse_size(const char *text, uint64_t *bytes);
kvf_status parse_count(const char *text, uint64_t *count);

// Copies `text` with its control characters as \xNN, cut to fit.
void escape_controls(const char *text, char *escaped, size_t escaped_bytes);

#endif
