#include "tests/fuzz/fuzz.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void (*seed_taker)(enum verdict verdict, struct input input);

static struct path scratch;

static void remove_scratch(void)
{
    remove_tree(scratch.text);
}

static void ignore_log(void *context, kvf_log_level level, const char *line)
{
}

const struct fuzz_target *fuzz_begin(const char *name)
{
    const struct fuzz_target *const *target = fuzz_targets;
    while (*target && strcmp((*target)->name, name) != 0) {
        target++;
    }
    if (!*target) {
        fprintf(stderr, "there is no fuzz target '%s'\n", name);
        exit(2);
    }
    const char *parent = getenv("TMPDIR");
    if (!parent) { // a target may write and sync files for every input
        parent = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp";
    }
    scratch = path_format("%s/kvferry-fuzz-XXXXXX", parent);
    ASSERT(mkdtemp(scratch.text));
    atexit(remove_scratch);
    signal(SIGPIPE, SIG_IGN);
    if (!getenv("KVFERRY_FUZZ_LOG")) {
        kvf_log_set_handler(ignore_log, NULL);
    }
    return *target;
}

void take_bytes(struct input *input, void *bytes, size_t size)
{
    size_t taken = MIN(size, input->size);
    memset(bytes, 0, size);
    if (taken > 0) {
        memcpy(bytes, input->bytes, taken);
        *input = (struct input){input->bytes + taken, input->size - taken};
    }
}

uint8_t take_byte(struct input *input)
{
    uint8_t byte = 0;
    take_bytes(input, &byte, sizeof byte);
    return byte;
}

struct input take_part(struct input *input)
{
    const uint8_t *end = input->size > 0 ? memchr(input->bytes, PART_SEPARATOR, input->size) : NULL;
    struct input part = {input->bytes, end ? (size_t)(end - input->bytes) : input->size};
    *input = end ? (struct input){end + 1, input->size - part.size - 1}
                 : (struct input){(const uint8_t *)"", 0};
    return part;
}

char *text_of(struct input input)
{
    char *text = malloc(input.size + 1);
    ASSERT(text);
    take_bytes(&input, text, input.size + 1);
    return text;
}

const char *scratch_folder(void)
{
    return scratch.text;
}

struct path scratch_path(const char *name)
{
    return path_format("%s/%s", scratch.text, name);
}

void write_scratch_file(const char *name, struct input input)
{
    struct path path = scratch_path(name);
    unlink(path.text);
    if (input.size > 0) {
        FILE *file = fopen(path.text, "we");
        ASSERT(file && fwrite(input.bytes, input.size, 1, file) == 1 && fclose(file) == 0);
    }
}

bool is_accepted(kvf_status status)
{
    ASSERT(status == KVF_OK || *kvf_last_error() != '\0');
    if (status != KVF_OK && getenv("KVFERRY_FUZZ_LOG")) {
        fprintf(stderr, "refused: %s\n", kvf_last_error());
    }
    set_last_error("%s", "");
    return status == KVF_OK;
}

void seed_buffer(enum verdict verdict, struct buffer *bytes)
{
    ASSERT(!bytes->failed && bytes->size > 0);
    seed_taker(verdict, (struct input){bytes->data, bytes->size});
    buffer_free(bytes);
}

void append_quoted(struct buffer *bytes, const char *text)
{
    for (; *text; text++) {
        buffer_append(bytes, *text == '\'' ? "\"" : *text == '`' ? "'" : text, 1);
    }
}

void seed_parts(enum verdict verdict, const char *const *parts)
{
    struct buffer bytes = {0};
    for (; *parts; parts++) {
        append_quoted(&bytes, *parts);
        buffer_append(&bytes, &(uint8_t){PART_SEPARATOR}, parts[1] != NULL);
    }
    seed_buffer(verdict, &bytes);
}
