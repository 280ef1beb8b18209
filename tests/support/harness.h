// A real store in a process of its own, in a directory of its own, for each test.
#ifndef KVFERRY_TESTS_SUPPORT_HARNESS_H
#define KVFERRY_TESTS_SUPPORT_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/files.h"
#include "tests/support/faults.h"
#include "tools/bench/gpu_tools.h"

// Only a hang takes this long: no test depends on how fast the machine is.
enum {
    PATIENCE_MS = 60 * 1000
};

#define assert_status(call, expected) check_status((call), (expected), __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, KVF_OK)

// The call fails with `expected`, and its message has `words` in it.
#define assert_error(call, expected, words)                                                        \
    (assert_status(call, expected), check_text(kvf_last_error(), (words), __FILE__, __LINE__))

#define EVENTUALLY(condition)                                                                      \
    for (uint64_t until_ = deadline_after_ms(PATIENCE_MS); !(condition);)                          \
    pause_or_fail(until_, #condition, __FILE__, __LINE__)

// Flags for start_store, or for an embedded store.
#define FLAGS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NO_FLAGS ((const char *const[]){NULL})

// `start` must call set_up_world.
#define TEST_AFTER(start, function)                                                                \
    cmocka_unit_test_setup_teardown(function, start, tear_down_world)
#define TEST(function) TEST_AFTER(set_up_world, function)

struct world {
    struct path directory;
    struct path socket;
    struct path disks[2];
    struct path log;
    struct faults *faults;
    pid_t store;
    bool in_container; // the next store gets no io_uring, no O_DIRECT and no locked memory
    kvf_client *client;
};

extern struct world world;

// NULL, unless the program was started with the argument "gpu".
extern const struct gpu_tools *gpu;

// Call first. With the argument "gpu" and no GPU it exits, reporting a skip. Any other argument
// is a pattern for the tests to run.
void begin_tests(int count, char **arguments);
int set_up_world(void **state);
int tear_down_world(void **state);

// Frees it when the test ends, in the reverse order of these calls.
void defer(void (*release)(void *), void *object);

// Starts a store, and returns once it serves and world.client is connected to it.
void start_store(const char *const *flags);

// With this much RAM, and one drive.
void start_store_with_disk(const char *ram, const char *disk_size);

// Returns the exit status as waitpid gives it, once world.client has noticed.
int signal_store(int signal_number);

// Returns once it is stopped. SIGCONT wakes it.
void freeze_store(void);

// By SIGTERM; it must exit with 0.
void stop_store(void);

// Freed when the test ends.
kvf_client *open_client(uint32_t flags);
kvf_client *open_embedded(const char *const *store_flags);

// A number from `stat`, such as ("hits", "ram") or ("chunks", NULL).
uint64_t stat_of(const char *name, const char *part);
size_t count_in_log(const char *words);

// How many of a process's mappings have this in their name.
size_t count_mappings(pid_t process, const char *name);
void assert_nothing_is_pinned(void);

// Runs `body` in a forked child, which dies with us. The caller waits for it.
pid_t fork_child(void (*body)(void *), void *argument);

void check_status(kvf_status status, kvf_status expected, const char *file, int line);
void check_text(const char *text, const char *words, const char *file, int line);
void pause_or_fail(uint64_t deadline_ns, const char *condition, const char *file, int line);

// In /proc/PID/fd and the like.
size_t count_entries(pid_t pid, const char *folder);

#endif
