#include "engine/tokenizer/description.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/status.h"
#include "engine/checkpoint/json_file.h"
#include "engine/tokenizer/fields.h"

struct scanner {
    char *next; // in a text that ends with a NUL
    struct description *description;
    const char *copied; // how far `rest` has got
    struct buffer rest; // the text without the two lists, for jansson
};

static char peek(struct scanner *scanner)
{
    while (*scanner->next == ' ' || *scanner->next == '\n' || *scanner->next == '\r' ||
           *scanner->next == '\t') {
        scanner->next++;
    }
    return *scanner->next;
}

static bool take(struct scanner *scanner, char expected)
{
    bool is_there = peek(scanner) == expected;
    scanner->next += is_there;
    return is_there;
}

// Gives a string's inside, as it is written.
static bool take_raw_string(struct scanner *scanner, struct span *raw)
{
    if (!take(scanner, '"')) {
        return false;
    }
    char *end = scanner->next;
    while (*end != '"' && (uint8_t)*end >= ' ') {
        end += *end == '\\' && end[1] != '\0' ? 2 : 1;
    }
    *raw = (struct span){scanner->next, end - scanner->next};
    scanner->next = end + (*end == '"');
    return *end == '"';
}

// The few strings with escapes go through jansson, and shrink in place.
static bool take_string(struct scanner *scanner, struct span *text)
{
    if (!take_raw_string(scanner, text)) {
        return false;
    }
    if (!memchr(text->text, '\\', text->size)) {
        return utf8_valid_size(*text) == text->size;
    }
    char *inside = scanner->next - 1 - text->size;
    json_t *string = json_loadb(inside - 1, text->size + 2, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    bool is_valid = string != NULL;
    text->size = json_string_length(string);
    memcpy(inside, span_of_json(string).text, text->size);
    json_decref(string);
    return is_valid;
}

static kvf_status take_token(struct scanner *scanner)
{
    struct listed_token token;
    if (!take_string(scanner, &token.spelling) || !take(scanner, ':')) {
        return FAIL(KVF_CORRUPT, "\"vocab\" is malformed");
    }
    bool has_digits = isdigit((uint8_t)peek(scanner));
    unsigned long long id = strtoull(scanner->next, &scanner->next, 10);
    if (!has_digits || (peek(scanner) != ',' && peek(scanner) != '}')) {
        return FAIL(KVF_CORRUPT, "the id of \"%.*s\" must be a whole number",
                    SPAN_SHOWN(token.spelling));
    }
    token.id = (uint32_t)MIN(id, NO_TOKEN);
    BUFFER_PUSH(&scanner->description->tokens, token);
    return KVF_OK;
}

// A merge is ["left", "right"] or "left right". The latter may follow a line about their version.
static kvf_status take_merge(struct scanner *scanner)
{
    struct buffer *merges = &scanner->description->merges;
    struct listed_merge merge = {0};
    struct span line;
    bool is_pair = false;
    if (take(scanner, '[')) {
        is_pair = take_string(scanner, &merge.left) && take(scanner, ',') &&
                  take_string(scanner, &merge.right) && take(scanner, ']');
    } else if (take_string(scanner, &line)) {
        if (span_starts_with(line, span_of_string("#version"))) {
            return KVF_OK;
        }
        const char *space = memchr(line.text, ' ', line.size);
        is_pair = space != NULL;
        if (is_pair) {
            merge.left = span_part(line, 0, space - line.text);
            merge.right = span_part(line, merge.left.size + 1, line.size);
        }
    }
    if (!is_pair || merge.left.size == 0 || merge.right.size == 0) {
        return FAIL(KVF_CORRUPT, "merge %zu: it is not a pair of tokens",
                    BUFFER_COUNT(*merges, struct listed_merge) + 1);
    }
    BUFFER_PUSH(merges, merge);
    return KVF_OK;
}

// Takes the items after an opening bracket, and the closing one. Only the brackets reach `rest`.
static kvf_status take_items(struct scanner *scanner, char closing,
                             kvf_status (*take_item)(struct scanner *))
{
    buffer_append(&scanner->rest, scanner->copied, scanner->next - scanner->copied);
    if (peek(scanner) != closing) {
        do {
            TRY(take_item(scanner));
        } while (take(scanner, ','));
    }
    scanner->copied = scanner->next;
    return take(scanner, closing) ? KVF_OK : FAIL(KVF_CORRUPT, "\"model\" is malformed");
}

// Counts brackets to find the two lists. jansson checks the text around them.
static kvf_status scan(struct scanner *scanner)
{
    long depth = 0;
    bool is_in_model = false;
    for (char next = peek(scanner); next != '\0'; next = peek(scanner)) {
        struct span key;
        if (next != '"') {
            depth += (next == '{' || next == '[') - (next == '}' || next == ']');
            scanner->next++;
        } else if (take_raw_string(scanner, &key) && take(scanner, ':')) {
            is_in_model = depth == 1 ? span_is(key, "model") : is_in_model;
            bool is_field = is_in_model && depth == 2;
            if (is_field && span_is(key, "vocab") && take(scanner, '{')) {
                TRY(take_items(scanner, '}', take_token));
            } else if (is_field && span_is(key, "merges") && take(scanner, '[')) {
                TRY(take_items(scanner, ']', take_merge));
            }
        }
    }
    return KVF_OK;
}

static kvf_status parse(struct scanner *scanner)
{
    struct description *description = scanner->description;
    const char *end = scanner->next + description->text.size;
    TRY(scan(scanner));
    buffer_append(&scanner->rest, scanner->copied, end - scanner->copied);
    if (scanner->rest.failed || description->tokens.failed || description->merges.failed) {
        return FAIL_NO_MEMORY();
    }
    description->root = json_loadb(scanner->rest.data, scanner->rest.size, JSON_ALLOW_NUL, NULL);
    return json_is_object(description->root) ? KVF_OK
                                             : FAIL(KVF_CORRUPT, "it is not a JSON object");
}

// Where the file is not JSON at all, jansson can name the line. Scanning changed our copy, so this
// reads it again.
static kvf_status explain_failure(const char *path, kvf_status status)
{
    json_error_t error;
    json_t *whole = json_load_file(path, JSON_ALLOW_NUL, &error);
    bool is_json = whole || json_error_code(&error) == json_error_null_byte_in_key;
    json_decref(whole);
    if (is_json || status == KVF_NO_MEMORY) {
        return FAIL(status, "%s: %s", path, kvf_last_error());
    }
    return FAIL(status, "%s is not JSON: line %d: %s", path, error.line, error.text);
}

kvf_status description_read(struct description *description, const char *folder)
{
    struct path path = path_format("%s/tokenizer.json", folder);
    TRY(read_whole_file(path.text, &description->text));
    struct scanner scanner = {
        .next = description->text.data,
        .description = description,
        .copied = description->text.data,
    };
    kvf_status status = parse(&scanner);
    buffer_free(&scanner.rest);
    return status == KVF_OK ? KVF_OK : explain_failure(path.text, status);
}

void description_free(struct description *description)
{
    json_decref(description->root);
    buffer_free(&description->tokens);
    buffer_free(&description->merges);
    buffer_free(&description->text);
}
