// The fuzz targets without libFuzzer.
//
//     fuzz_replay                        lists them
//     fuzz_replay TARGET                 runs its seeds and findings, and damaged copies of them
//     fuzz_replay TARGET FILE...         runs these inputs
//     fuzz_replay TARGET --sow FOLDER    writes its seeds and findings there
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

enum {
    DAMAGED_COPIES = 4
};

static const struct fuzz_target *target;
static const char *corpus_folder;
static unsigned seed_count;
static unsigned wrong_count;

// From memory of just its size, so that a sanitizer sees a read beyond it.
static bool run_copy(struct input input, size_t changed_place, uint8_t change)
{
    uint8_t *copy = malloc(MAX(input.size, 1));
    size_t size = input.size;
    ASSERT(copy);
    take_bytes(&input, copy, size);
    if (changed_place < size) {
        copy[changed_place] ^= change;
    }
    bool was_accepted = target->run((struct input){copy, size});
    free(copy);
    return was_accepted;
}

static void replay_seed(enum verdict verdict, struct input input)
{
    unsigned random = ++seed_count;
    if (run_copy(input, 0, 0) != (verdict == ACCEPTED) && verdict != EITHER) {
        fprintf(stderr, "seed %u was wrongly %s\n", seed_count,
                verdict == ACCEPTED ? "refused" : "accepted");
        wrong_count++;
    }
    for (unsigned i = 0; i < DAMAGED_COPIES; i++) {
        size_t place = rand_r(&random) % input.size;
        struct input copy = {input.bytes, i == 0 ? place : input.size};
        run_copy(copy, place, (uint8_t)(1 << rand_r(&random) % 8));
    }
}

static void write_seed(enum verdict verdict, struct input input)
{
    FILE *file = fopen(path_format("%s/seed-%u", corpus_folder, ++seed_count).text, "we");
    ASSERT(file && fwrite(input.bytes, input.size, 1, file) == 1 && fclose(file) == 0);
}

static void replay_file(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        perror(path);
        exit(EXIT_FAILURE);
    }
    struct buffer bytes = {0};
    char piece[4096];
    for (size_t size; (size = fread(piece, 1, sizeof piece, file)) > 0;) {
        buffer_append(&bytes, piece, size);
    }
    fclose(file);
    bool was_accepted = run_copy((struct input){bytes.data, bytes.size}, 0, 0);
    printf("%s: %s\n", path, was_accepted ? "accepted" : "refused");
    buffer_free(&bytes);
}

int main(int count, char **arguments)
{
    if (count < 2) {
        for (size_t i = 0; fuzz_targets[i]; i++) {
            puts(fuzz_targets[i]->name);
        }
        return EXIT_SUCCESS;
    }
    target = fuzz_begin(arguments[1]);
    corpus_folder = count == 4 && strcmp(arguments[2], "--sow") == 0 ? arguments[3] : NULL;
    if (count > 2 && !corpus_folder) {
        for (int i = 2; i < count; i++) {
            replay_file(arguments[i]);
        }
        return EXIT_SUCCESS;
    }
    seed_taker = corpus_folder ? write_seed : replay_seed;
    target->sow();
    printf("%s: %u seeds\n", target->name, seed_count);
    return seed_count > 0 && wrong_count == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
