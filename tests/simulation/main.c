// Runs the real stores, clients and transport in simulated worlds, and checks the promise there.
//
// A world is one process with one thread, in which the product's threads take turns; os/ gives
// them their clock, memory, disks and network. So a seed decides all that happens, in one build.
#include <inttypes.h>
#include <openssl/hmac.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"
#include "base/options.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

enum {
    LONGEST_RUN_SECONDS = 60, // against a loop that never gives up its turn
    DEFAULT_MOST_FAILURES = 10,
};

struct options {
    const char *seeds;
    struct run_settings run;
    uint64_t most_failures;
    bool fails_each_call;
    bool runs_twice;
};

#define FIELD(name) offsetof(struct options, name)

static const struct flag flags[] = {
    {"seeds", OPTION_TEXT, FIELD(seeds), "FIRST[-LAST]", "the worlds to run (required)"},
    {"requests", OPTION_COUNT, FIELD(run.request_count), "N", "in each (default: 30 to 150)"},
    {"fail-call", OPTION_COUNT, FIELD(run.failing_call), "N",
     "of all allocations and I/O, fail the Nth and no other"},
    {"fail-each-call", OPTION_SWITCH, FIELD(fails_each_call), NULL, "do that for every N"},
    {"twice", OPTION_SWITCH, FIELD(runs_twice), NULL, "run each twice, and compare the traces"},
    {"most-failures", OPTION_COUNT, FIELD(most_failures), "N", "stop after these (default: 10)"},
    {"verbose", OPTION_SWITCH, FIELD(run.is_verbose), NULL, "print what happens"},
    {0},
};

static struct path folder;
static uint64_t run_count;
static uint64_t failure_count;
static uint64_t hash_of_all;

static bool run_once(const struct run_settings *settings)
{
    ASSERT(mkdir(folder.text, 0700) == 0);
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        alarm(LONGEST_RUN_SECONDS);
        ASSERT(chdir(folder.text) == 0);
        world_run(settings);
    }
    int status = 0;
    ASSERT(waitpid(child, &status, 0) == child);
    remove_tree(folder.text);
    if (WIFSIGNALED(status)) {
        printf("FAILED: %s\n", strsignal(WTERMSIG(status)));
    }
    return status == 0;
}

static void run(const struct options *options)
{
    bool has_passed = run_once(&options->run);
    uint64_t hash = outcome->trace_hash;
    if (has_passed && options->runs_twice &&
        (!run_once(&options->run) || outcome->trace_hash != hash)) {
        printf("FAILED: the second run went another way\n");
        has_passed = false;
    }
    run_count++;
    hash_of_all = mix_bits(hash_of_all ^ hash);
    if (!has_passed) {
        failure_count++;
        printf("    to see it: simulate --verbose --seeds %" PRIu64 " --requests %" PRIu64
               " --fail-call %" PRIu64 "\n",
               options->run.seed, options->run.request_count, options->run.failing_call);
    }
}

// It ends with the run that had no Nth call.
static void run_seed(struct options *options)
{
    options->run.failing_call = options->fails_each_call ? 1 : options->run.failing_call;
    run(options);
    while (options->fails_each_call && outcome->fallible_calls >= options->run.failing_call &&
           failure_count < options->most_failures) {
        options->run.failing_call++;
        run(options);
    }
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const struct tally *)left)->name, ((const struct tally *)right)->name);
}

static void print_summary(void)
{
    size_t count = 0;
    while (outcome->tallies[count].name) {
        count++;
    }
    qsort(outcome->tallies, count, sizeof *outcome->tallies, by_name);
    for (size_t i = 0; i < count; i++) {
        printf("%12" PRIu64 "  %s\n", outcome->tallies[i].count, outcome->tallies[i].name);
    }
    printf("%" PRIu64 " runs, %" PRIu64 " failed; their traces hash to %016" PRIx64 "\n", run_count,
           failure_count, hash_of_all);
}

static bool read_seeds(const char *text, uint64_t *first, uint64_t *last)
{
    char *end = NULL;
    *first = *last = strtoull(text, &end, 10);
    if (end > text && *end == '-') {
        *last = strtoull(end + 1, &end, 10);
    }
    return end > text && *end == '\0' && *first <= *last && *last < UINT64_MAX;
}

// No variable may sway a world. libevent is left with poll, which os/ has.
static void prepare_environment(void)
{
    clearenv();
    setenv("EVENT_NOEPOLL", "1", true);
    setenv("EVENT_NOSELECT", "1", true);
    HMAC(EVP_sha256(), "", 0, NULL, 0, NULL, NULL); // or OpenSSL would set itself up in every run
}

int main(int count, const char **arguments)
{
    struct options options = {.seeds = "", .most_failures = DEFAULT_MOST_FAILURES};
    uint64_t last_seed = 0;
    if (options_parse(flags, arguments + 1, &options, NULL) != KVF_OK ||
        !read_seeds(options.seeds, &options.run.seed, &last_seed) || options.most_failures == 0) {
        fprintf(stderr, "%s\n",
                *kvf_last_error() ? kvf_last_error() : "a flag is missing, or out of range");
        options_print_help(flags, stderr);
        return 2;
    }
    const char *temporary = getenv("TMPDIR");
    struct path parent =
        path_format("%s/kvferry-simulation-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(parent.text)) {
        perror(parent.text);
        return 2;
    }
    folder = path_format("%s/world", parent.text);
    outcome =
        mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT(outcome != MAP_FAILED);
    prepare_environment();
    for (; options.run.seed <= last_seed && failure_count < options.most_failures;
         options.run.seed++) {
        run_seed(&options);
    }
    remove_tree(parent.text);
    print_summary();
    return failure_count > 0;
}
