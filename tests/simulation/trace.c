#include "tests/simulation/trace.h"

#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "kvferry.h"
#include "tests/simulation/os/threads.h"

enum {
    LINE_BYTES = 1024
};

struct outcome *outcome;
static uint64_t draw_state;
static bool prints_notes;

static void print_line(const char *kind, const char *text)
{
    printf("%11.6f %-10s %s%s\n", (double)now_ns / NS_PER_SECOND, this_process()->name, kind, text);
    fflush(stdout);
}

static void on_log(void *context, kvf_log_level level, const char *line)
{
    if (prints_notes) {
        print_line("logs: ", line);
    }
}

static void on_libevent_log(int severity, const char *line)
{
    on_log(NULL, KVF_LOG_WARNING, line);
}

void trace_start(uint64_t seed, bool is_verbose)
{
    draw_state = mix_bits(seed);
    prints_notes = is_verbose;
    outcome->trace_hash = 0;
    outcome->fallible_calls = 0;
    kvf_log_set_handler(on_log, NULL);
    event_set_log_callback(on_libevent_log);
}

uint64_t draw_below(uint64_t limit)
{
    ASSERT(limit > 0);
    return mix_bits(draw_state++) % limit;
}

uint64_t draw_between(uint64_t least, uint64_t most)
{
    return least + draw_below(most - least + 1);
}

uint64_t draw_scaled(uint64_t least, uint64_t most)
{
    uint64_t halvings = draw_below(64 - __builtin_clzll(most / least));
    return draw_between(least, most >> halvings);
}

bool one_in(uint64_t count)
{
    return draw_below(count) == 0;
}

void trace_value(uint64_t value)
{
    outcome->trace_hash = mix_bits(outcome->trace_hash ^ value);
}

void note(const char *format, ...)
{
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    trace_value(XXH3_64bits(text, strlen(text)));
    if (prints_notes) {
        print_line("", text);
    }
}

void tally(const char *name, uint64_t count)
{
    struct tally *place = outcome->tallies;
    while (place->name && strcmp(place->name, name) != 0) {
        place++;
        ASSERT(place < outcome->tallies + MAX_TALLIES);
    }
    *place = (struct tally){name, place->count + count};
}

void fail_run(const char *format, ...)
{
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_line("FAILED: ", text);
    _exit(1);
}
