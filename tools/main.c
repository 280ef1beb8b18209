// `kvferry`: exits with 0, with 2 for a wrong command line, and with 1 for any other failure.
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "tools/commands.h"

enum {
    EXIT_USAGE = 2
};

static const struct command *const commands[] = {
    &serve_command, &route_command,  &store_command,  &stat_command,  &purge_command,
    &check_command, &doctor_command, &replay_command, &bench_command,
};

static void print_overview(FILE *out)
{
    fprintf(out,
            "kvferry keeps a language model's KV cache in RAM and on disk, and brings it back.\n\n"
            "usage: kvferry COMMAND [FLAGS]\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(out, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    }
    fprintf(out, "\n`kvferry COMMAND --help` lists a command's flags.\n");
}

static void print_help(const struct command *command)
{
    printf("%s.\n\nusage: kvferry %s %s\n\n", command->summary, command->name, command->usage);
    options_print_help(command->flags, stdout);
    printf("\n");
    if (command->details) {
        printf("%s\n", command->details);
    }
    options_print_variables(command->flags, stdout);
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i]->name) == 0) {
            return commands[i];
        }
    }
    return NULL;
}

static kvf_status run(const char *const *words)
{
    if (is_help(words[0]) || strcmp(words[0], "help") == 0) {
        print_overview(stdout);
        return KVF_OK;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("kvferry %s\n", kvf_version());
        return KVF_OK;
    }
    const struct command *command = find_command(words[0]);
    if (!command) {
        return FAIL(KVF_INVALID, "there is no command '%s': see `kvferry --help`", words[0]);
    }
    for (const char *const *word = words + 1; *word; word++) {
        if (is_help(*word)) {
            bool is_serve = command == &bench_command && strcmp(words[1], "serve") == 0;
            print_help(is_serve ? &bench_serve_command : command);
            return KVF_OK;
        }
    }
    return command->run(words + 1);
}

int main(int count, char **words)
{
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    kvf_status status = run((const char *const *)words + 1);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == KVF_OK) {
        status = FAIL(KVF_IO_ERROR, "cannot write the output");
    }
    if (status == KVF_OK) {
        return EXIT_SUCCESS;
    }
    char line[2048];
    escape_controls(kvf_last_error(), line, sizeof line);
    fprintf(stderr, "kvferry: %s\n", line);
    return status == KVF_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}
