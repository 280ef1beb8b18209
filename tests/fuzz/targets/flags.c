// Command lines, a word to a part, of `store` and `serve`. Each word is also read as a
// size, a count, an address, and lists of cards and URLs. Nothing is opened or resolved.
#include <stdlib.h>
#include <string.h>

#include "base/address.h"
#include "base/text.h"
#include "kvstore/config.h"
#include "tests/fuzz/fuzz.h"
#include "tools/commands/serve_options.h"
#include "tools/route/origins.h"
#include "transport/cards.h"

enum {
    MAX_WORDS = 80
};

static void read_numbers(const char *word)
{
    uint64_t count = 0;
    uint64_t bytes = 0;
    bool is_count = is_accepted(parse_count(word, &count));
    if (is_accepted(parse_size(word, &bytes))) {
        ASSERT(!is_count || count == bytes);
        uint64_t shown_bytes = 0;
        // It is shown to one decimal, and no flag takes EiB.
        ASSERT(bytes >= MIB * TIB || parse_size(format_size(bytes).text, &shown_bytes) == KVF_OK);
        ASSERT(shown_bytes == 0 || MAX(bytes, shown_bytes) - MIN(bytes, shown_bytes) <= bytes / 16);
    }
}

static void read_word(const char *word)
{
    read_numbers(word);
    char escaped[24];
    escape_controls(word, escaped, sizeof escaped);
    ASSERT(!strpbrk(escaped, "\r\n\033"));
    struct address_text host;
    uint16_t port = 0;
    if (is_accepted(address_split(word, &host, &port))) {
        ASSERT(strlen(host.text) < sizeof host.text);
        address_join(host.text, port);
    }
    struct cards cards = {0};
    ASSERT(!is_accepted(cards_parse(word, &cards)) || cards.count > 0);
    struct buffer origins = {0};
    ASSERT(!is_accepted(origins_read(word, &origins)) || origins.size > 0);
    buffer_free(&origins);
}

static bool read_as_store(const char *const *words)
{
    struct store_config config;
    bool is_sound = is_accepted(store_config_read(words, NULL, &config));
    ASSERT(!is_sound || (config.ram_bytes >= MIB && config.handoff_bytes <= config.ram_bytes &&
                         (config.disks.count > 0) == (config.disk_bytes > 0)));
    store_config_free(&config);
    return is_sound;
}

static bool read_as_serve(const char *const *words)
{
    struct serve_options options;
    bool is_sound = is_accepted(serve_options_read(words, &options));
    ASSERT(!is_sound || (options.model && options.engine.block_tokens > 0));
    buffer_free(&options.store_words);
    return is_sound;
}

// The first part is the value of these variables, unless it is empty.
static void set_variables(struct input input)
{
    static const char *const names[] = {"KVFERRY_DISK", "KVFERRY_QUOTA", "KVFERRY_NO_IO_URING",
                                        "KVFERRY_HANDOFF_RAM"};
    char *value = text_of(input);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        unsetenv(names[i]);
    }
    // The C library keeps every value that setenv is given.
    static char assignment[256];
    if (*value) {
        snprintf(assignment, sizeof assignment, "%s=%s", names[*value & 3], value + 1);
        putenv(assignment);
    }
    free(value);
}

static bool run(struct input input)
{
    set_variables(take_part(&input));
    char *words[MAX_WORDS + 1] = {0};
    for (size_t i = 0; i < MAX_WORDS && input.size > 0; i++) {
        words[i] = text_of(take_part(&input));
        read_word(words[i]);
    }
    bool suits_store = read_as_store((const char *const *)words);
    bool suits_serve = read_as_serve((const char *const *)words);
    for (size_t i = 0; words[i]; i++) {
        free(words[i]);
    }
    return suits_store || suits_serve;
}

// Its digits and their divisor both overflow.
static void sow_endless_size(void)
{
    struct buffer seed = {0};
    append_quoted(&seed, "\xff--socket=s\xff--disk-writes-per-day=1.");
    for (int i = 0; i < 5000; i++) {
        append_quoted(&seed, "1");
    }
    seed_buffer(REFUSED, &seed);
}

static void sow(void)
{
    sow_endless_size();
    SEED(ACCEPTED, "", "--socket", "s", "--ram=1.5 MiB", "--disk", "a", "--disk", "b",
         "--disk-size", "8GB", "--disk-read-limit", "1.5t", "--quota", "acme=30%", "--eviction",
         "lru", "--compression=on", "--no-io-uring", "--stall-timeout-ms", "100", "--log-level",
         "info");
    SEED(ACCEPTED, "0a:b", "--socket=s", "--ram", "2m", "--disk-size=1g", "--listen", "[::1]:7400",
         "--peers", "127.0.0.1:7401,7402", "--net-devices", "shm,shm");
    SEED(ACCEPTED, "1a=5%:b=7%", "--model", "m", "--host", "::1", "--port", "0", "--tp", "2",
         "--dtype", "float16", "--device", "cpu", "--kv-dtype", "fp8", "--ram", "4096k");
    SEED(ACCEPTED, "2true", "--model=m", "--store", "s", "--block-size", "32", "--always-load");
    SEED(REFUSED, "38M", "--replicas", "http://localhost:8000/,http://[::1]",
         "18446744073709551615");
}

const struct fuzz_target flags_target = {"flags", run, sow, .takes_json = false};
