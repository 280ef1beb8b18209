#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/status.h"

struct size_text format_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    while (value >= 1024) {
        value /= 1024;
        unit++;
    }
    struct size_text result;
    int decimals = value == (double)(uint64_t)value ? 0 : 1;
    snprintf(result.text, sizeof result.text, "%.*f %s", decimals, value, units[unit]);
    return result;
}

// Not strtod, whose decimal point follows the host program's locale.
static const char *read_decimal(const char *text, long double *value)
{
    long double divisor = 1;
    bool has_point = false;
    bool has_digit = false;
    *value = 0;
    for (; isdigit((unsigned char)*text) || (*text == '.' && !has_point); text++) {
        if (*text == '.') {
            has_point = true;
            continue;
        }
        has_digit = true;
        *value = *value * 10 + (*text - '0');
        divisor *= has_point ? 10 : 1;
    }
    *value /= divisor;
    return has_digit ? text : NULL;
}

// The bytes in a unit such as "GiB", or 0 if it is none.
static long double unit_bytes(const char *unit)
{
    static const char prefixes[] = "kmgtp";
    if (*unit == '\0' || strcasecmp(unit, "b") == 0) {
        return 1;
    }
    const char *prefix = strchr(prefixes, tolower((unsigned char)*unit));
    const char *rest = unit + 1;
    bool decimal = strcasecmp(rest, "b") == 0;
    bool binary = *rest == '\0' || strcasecmp(rest, "i") == 0 || strcasecmp(rest, "ib") == 0;
    if (!prefix || !(decimal || binary)) {
        return 0;
    }
    long double bytes = 1;
    for (const char *step = prefixes; step <= prefix; step++) {
        bytes *= decimal ? 1000 : 1024;
    }
    return bytes;
}

kvf_status parse_size(const char *text, uint64_t *bytes)
{
    long double value = 0;
    const char *rest = read_decimal(text + strspn(text, " "), &value);
    char unit[8] = "";
    char extra[2];
    bool one_word = rest && sscanf(rest, "%7s %1s", unit, extra) < 2;
    long double scale = one_word ? unit_bytes(unit) : 0;
    if (scale == 0) {
        return FAIL(KVF_INVALID, "'%s' is not a size: write it like 512MiB, 8G or 1.5TB", text);
    }
    if (!(value * scale < (long double)INT64_MAX)) { // thousands of digits give no number at all
        return FAIL(KVF_INVALID, "'%s' is too large a size", text);
    }
    *bytes = (uint64_t)(value * scale + 0.5L);
    return KVF_OK;
}

kvf_status parse_count(const char *text, uint64_t *count)
{
    char *end = NULL;
    errno = 0;
    *count = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end != '\0' || errno != 0) {
        return FAIL(KVF_INVALID, "'%s' is not a whole number", text);
    }
    return KVF_OK;
}

void escape_controls(const char *text, char *escaped, size_t escaped_bytes)
{
    size_t length = 0;
    for (; *text && length + sizeof "\\xNN" < escaped_bytes; text++) {
        unsigned char byte = (unsigned char)*text;
        if (byte < ' ' || byte == 0x7f) {
            length += (size_t)snprintf(escaped + length, sizeof "\\xNN", "\\x%02x", byte);
        } else {
            escaped[length++] = *text;
        }
    }
    escaped[length] = '\0';
}
