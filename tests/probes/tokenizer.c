// probe_tokenizer FOLDER: answers requests about that folder's tokenizer, a line for a line.
//
//   encode ADD_SPECIAL HEX                    ids, or "error" and the message
//   decode KEEPS_SPECIAL CONTINUES_TEXT IDS   in hex, what each push and the finish gave
//   bytes IDS                                 in hex, what each stands for
//   find HEX                                  the id, if there is one
//   size
//
// Flags are 0 or 1. Every item of an answer ends with a comma.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/tokenizer/tokenizer.h"

static bool read_number(char **line, uint32_t *number)
{
    char *start = *line;
    *number = (uint32_t)strtoul(start, line, 10);
    return *line != start;
}

static bool read_flag(char **line)
{
    uint32_t number = 0;
    return read_number(line, &number) && number != 0;
}

// Decodes in place, and puts a NUL behind the bytes.
static size_t read_hex(char *line)
{
    size_t size = 0;
    for (const char *next = line + strspn(line, " "); next[0] > ' ' && next[1] > ' '; next += 2) {
        char digits[] = {next[0], next[1], '\0'};
        line[size++] = (char)strtoul(digits, NULL, 16);
    }
    line[size] = '\0';
    return size;
}

static void print_hex(const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        printf("%02x", ((const uint8_t *)bytes)[i]);
    }
    putchar(',');
}

static void encode(const struct tokenizer *tokenizer, char *line)
{
    bool add_special = read_flag(&line);
    size_t size = read_hex(line);
    struct buffer tokens = {0};
    if (tokenizer_encode(tokenizer, line, size, add_special, &tokens) != KVF_OK) {
        printf("error %s,", kvf_last_error());
    }
    for (size_t i = 0; i < BUFFER_COUNT(tokens, uint32_t); i++) {
        printf("%u,", ((const uint32_t *)tokens.data)[i]);
    }
    buffer_free(&tokens);
}

static void decode(const struct tokenizer *tokenizer, char *line)
{
    struct detokenizer stream = {.tokenizer = tokenizer};
    stream.keeps_special = read_flag(&line);
    stream.continues_text = read_flag(&line);
    struct buffer text = {0};
    for (uint32_t token = 0; read_number(&line, &token); buffer_clear(&text)) {
        detokenizer_push(&stream, token, &text);
        print_hex(text.data, text.size);
    }
    detokenizer_finish(&stream, &text);
    print_hex(text.data, text.size);
    buffer_free(&text);
}

static bool take_word(char **line, const char *word)
{
    bool is_there = strncmp(*line, word, strlen(word)) == 0;
    *line += is_there ? strlen(word) : 0;
    return is_there;
}

static void answer(const struct tokenizer *tokenizer, char *line)
{
    uint32_t token = 0;
    if (take_word(&line, "encode")) {
        encode(tokenizer, line);
    } else if (take_word(&line, "decode")) {
        decode(tokenizer, line);
    } else if (take_word(&line, "bytes")) {
        while (read_number(&line, &token)) {
            size_t size = 0;
            const char *bytes = tokenizer_bytes(tokenizer, token, &size);
            print_hex(bytes, size);
        }
    } else if (take_word(&line, "find")) {
        read_hex(line);
        if (tokenizer_find(tokenizer, line, &token)) {
            printf("%u,", token);
        }
    } else if (take_word(&line, "size")) {
        printf("%u,", tokenizer_size(tokenizer));
    } else {
        printf("error unknown request,");
    }
    putchar('\n');
}

int main(int count, char **arguments)
{
    if (count != 2) {
        fprintf(stderr, "usage: probe_tokenizer FOLDER\n");
        return 2;
    }
    struct tokenizer *tokenizer = NULL;
    kvf_status status = tokenizer_open(arguments[1], &tokenizer);
    if (status != KVF_OK) {
        fprintf(stderr, "%s: %s\n", kvf_status_name(status), kvf_last_error());
        return 1;
    }
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        answer(tokenizer, line);
    }
    free(line);
    tokenizer_close(tokenizer);
    return 0;
}
