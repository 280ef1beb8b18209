#include "tests/support/harness.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/log.h"
#include "kernels/kv/cuda_module.h"
#include "tools/commands/remote.h"

enum {
    EXIT_SKIP = 77,
    MAX_ARGUMENTS = 32,
    LOG_BYTES = 1 << 20
};

struct deferred {
    void (*release)(void *);
    void *object;
};

struct world world;
const struct gpu_tools *gpu;
static struct buffer deferred;
static char log_text[LOG_BYTES];

static void find_gpu(void)
{
    const struct kv_cuda *cuda = NULL;
    int count = 0;
    if (module_load("cuda", (const void **)&cuda) != KVF_OK ||
        cuda->count_devices(&count) != KVF_OK ||
        module_load("bench_cuda", (const void **)&gpu) != KVF_OK) {
        printf("skipped, for lack of a GPU: %s\n",
               cuda && count == 0 ? cuda->last_error() : kvf_last_error());
        exit(EXIT_SKIP);
    }
}

// The user's own settings must not lead a test to a real store or its directories.
static void forget_settings(void)
{
    for (char **entry = environ; *entry;) {
        if (strncmp(*entry, "KVFERRY_", strlen("KVFERRY_")) == 0) {
            unsetenv(path_format("%.*s", (int)strcspn(*entry, "="), *entry).text);
            entry = environ;
        } else {
            entry++;
        }
    }
}

void begin_tests(int count, char **arguments)
{
    forget_settings();
    log_set_level("error");
    for (int i = 1; i < count; i++) {
        if (strcmp(arguments[i], "gpu") == 0) {
            find_gpu();
        } else {
            cmocka_set_test_filter(arguments[i]);
        }
    }
}

int set_up_world(void **state)
{
    (void)state;
    // Not /tmp, which is often in memory.
    world = (struct world){.directory = path_format("/var/tmp/kvferry-test-XXXXXX")};
    assert_non_null(mkdtemp(world.directory.text));
    world.socket = path_format("%s/socket", world.directory.text);
    world.log = path_format("%s/log", world.directory.text);
    for (size_t i = 0; i < COUNT_OF(world.disks); i++) {
        world.disks[i] = path_format("%s/disk%zu", world.directory.text, i);
    }
    struct path faults = path_format("%s/faults", world.directory.text);
    int fd = open(faults.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(ftruncate(fd, sizeof *world.faults), 0);
    world.faults = mmap(NULL, sizeof *world.faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    setenv("KVFERRY_TEST_FAULTS", faults.text, 1);
    setenv("XDG_CACHE_HOME", world.directory.text, 1);
    return 0;
}

static const char *read_log(void)
{
    return read_text_file(world.log.text, log_text, sizeof log_text) ? log_text : "";
}

// A sanitizer's finding in the store shows in its exit status.
int tear_down_world(void **state)
{
    (void)state;
    *world.faults = (struct faults){0};
    if (world.store > 0) {
        kill(world.store, SIGCONT);
    }
    const struct deferred *list = deferred.data;
    for (size_t i = BUFFER_COUNT(deferred, struct deferred); i-- > 0;) {
        list[i].release(list[i].object);
    }
    buffer_free(&deferred);
    world.client = NULL;
    int status = world.store > 0 ? signal_store(SIGTERM) : 0;
    bool is_sound = status == 0 && count_in_log("Sanitizer") + count_in_log("bug at") == 0;
    if (!is_sound) {
        fprintf(stderr, "the store ended with status %#x:\n%s", status, read_log());
    }
    munmap(world.faults, sizeof *world.faults);
    remove_tree(world.directory.text);
    return is_sound ? 0 : -1;
}

void defer(void (*release)(void *), void *object)
{
    struct deferred entry = {release, object};
    BUFFER_PUSH(&deferred, entry);
}

static void enter_container(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 5),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_SETFL, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_DIRECT, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT_OF(rules), rules};
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) != 0 ||
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
        _exit(EXIT_FAILURE);
    }
}

pid_t fork_child(void (*body)(void *), void *argument)
{
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(argument);
        _exit(EXIT_SUCCESS);
    }
    return child;
}

static void become_store(void *arguments)
{
    dup2(open(world.log.text, O_WRONLY | O_CREAT | O_APPEND, 0600), STDERR_FILENO);
    if (world.in_container) {
        enter_container();
    }
    execv(*(char **)arguments, arguments);
    _exit(EXIT_FAILURE);
}

static bool store_answers(void)
{
    if (waitpid(world.store, NULL, WNOHANG) != 0) {
        world.store = 0;
        fail_msg("the store did not start:\n%s", read_log());
    }
    return kvf_client_connected(world.client);
}

void start_store(const char *const *flags)
{
    struct path self;
    assert_non_null(realpath("/proc/self/exe", self.text));
    struct path program = path_format("%s/faulty_kvferry", path_parent(self.text).text);
    const char *arguments[MAX_ARGUMENTS] = {program.text, "store", "--socket", world.socket.text};
    for (size_t count = 4; *flags; flags++) {
        ASSERT(count + 1 < MAX_ARGUMENTS);
        arguments[count++] = *flags;
    }
    world.store = fork_child(become_store, arguments);
    world.client = world.client ? world.client : open_client(0);
    EVENTUALLY(store_answers())
        ;
}

void start_store_with_disk(const char *ram, const char *disk_size)
{
    start_store(FLAGS("--ram", ram, "--disk", world.disks[0].text, "--disk-size", disk_size));
}

int signal_store(int signal_number)
{
    int status = 0;
    assert_int_equal(kill(world.store, signal_number), 0);
    assert_int_equal(waitpid(world.store, &status, 0), world.store);
    world.store = 0;
    EVENTUALLY(!world.client || !kvf_client_connected(world.client))
        ;
    return status;
}

void freeze_store(void)
{
    assert_int_equal(kill(world.store, SIGSTOP), 0);
    assert_int_equal(waitpid(world.store, NULL, WUNTRACED), world.store);
}

void stop_store(void)
{
    if (signal_store(SIGTERM) != 0) {
        fail_msg("the store did not stop cleanly:\n%s", read_log());
    }
}

static void close_client(void *client)
{
    kvf_client_close(client);
}

static kvf_client *open_with(uint32_t flags, const char *const *store_flags)
{
    kvf_client *client = NULL;
    kvf_client_params params =
        KVF_INIT(kvf_client_params, .socket_path = world.socket.text, .flags = flags,
                 .store_flags = store_flags, .host_threads = 2, .staging_bytes = 8 * MIB);
    assert_ok(kvf_client_open(&params, &client));
    defer(close_client, client);
    return client;
}

kvf_client *open_client(uint32_t flags)
{
    return open_with(flags, NULL);
}

kvf_client *open_embedded(const char *const *store_flags)
{
    return open_with(KVF_CLIENT_EMBED, store_flags);
}

size_t count_mappings(pid_t process, const char *name)
{
    FILE *maps = fopen(path_format("/proc/%d/maps", process).text, "re");
    ASSERT(maps != NULL);
    size_t count = 0;
    for (struct path line; fgets(line.text, sizeof line.text, maps);) {
        count += strstr(line.text, name) != NULL;
    }
    fclose(maps);
    return count;
}

uint64_t stat_of(const char *name, const char *part)
{
    json_t *stat = NULL;
    assert_ok(remote_stat(world.client, &stat));
    const json_t *value = json_object_get(stat, name);
    assert_true(json_is_integer(part ? json_object_get(value, part) : value));
    uint64_t number = stat_number(stat, name, part);
    json_decref(stat);
    return number;
}

size_t count_in_log(const char *words)
{
    size_t count = 0;
    for (const char *at = strstr(read_log(), words); at; at = strstr(at + 1, words)) {
        count++;
    }
    return count;
}

static uint64_t count_pins_of_any_kind(void)
{
    return stat_of("transfers", NULL) + stat_of("pins", NULL) + stat_of("leases", NULL) +
           stat_of("takes", NULL);
}

void assert_nothing_is_pinned(void)
{
    EVENTUALLY(count_pins_of_any_kind() == 0)
        ;
    assert_int_equal(stat_of("quarantined_bytes", NULL), 0);
}

void check_status(kvf_status status, kvf_status expected, const char *file, int line)
{
    if (status != expected) {
        print_error("expected '%s' but got '%s'; the last error is: %s\n",
                    kvf_status_name(expected), kvf_status_name(status), kvf_last_error());
        _fail(file, line);
    }
}

void check_text(const char *text, const char *words, const char *file, int line)
{
    if (!strstr(text, words)) {
        print_error("'%s' is not in: %s\n", words, text);
        _fail(file, line);
    }
}

void pause_or_fail(uint64_t deadline_ns, const char *condition, const char *file, int line)
{
    if (clock_now_ns() > deadline_ns) {
        print_error("this never came true: %s\n", condition);
        _fail(file, line);
    }
    poll(NULL, 0, 2);
}

size_t count_entries(pid_t pid, const char *folder)
{
    DIR *listing = opendir(path_format("/proc/%d/%s", (int)pid, folder).text);
    ASSERT(listing);
    size_t count = 0;
    while (readdir(listing)) {
        count++;
    }
    closedir(listing);
    return count;
}
