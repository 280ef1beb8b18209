// Starting, embedding, forking and being killed.
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/oracle.h"

enum {
    LENGTH = 500,
#ifdef __SANITIZE_THREAD__
    KILLS = 10, // each start is slow there
#else
    KILLS = 50,
#endif
};

static struct model *model;
static struct rank *rank;
static struct text *text;

static void make_engine(void)
{
    model = make_small_model();
    rank = make_rank(model, (struct layout){.max_tokens = LENGTH});
    text = make_text(model, (struct text){.length = LENGTH});
}

static kvf_status try_embedding(const char *socket_path, const char *const *flags,
                                kvf_client **client)
{
    return kvf_client_open(&KVF_INIT(kvf_client_params, .socket_path = socket_path,
                                     .flags = KVF_CLIENT_EMBED, .store_flags = flags),
                           client);
}

#define DISK_FLAGS FLAGS("--ram", "4M", "--disk", world.disks[0].text, "--disk-size", "16M")

static void without_a_store_everything_misses_until_one_comes(void **state)
{
    world.client = open_client(0);
    make_engine();
    kvf_match match = {.size = sizeof match, .tokens = 1};
    assert_error(kvf_lookup(world.client, text->prompt, NULL, &match), KVF_UNAVAILABLE,
                 world.socket.text);
    assert_int_equal(match.tokens, 0);
    assert_status(run_store(rank, transfer_of(rank, text)), KVF_UNAVAILABLE);
    assert_status(load_text(rank, text), KVF_UNAVAILABLE);
    kvf_client *strict = NULL;
    assert_error(kvf_client_open(&KVF_INIT(kvf_client_params, .socket_path = world.socket.text,
                                           .flags = KVF_CLIENT_REQUIRE_STORE),
                                 &strict),
                 KVF_UNAVAILABLE, "no store answers");

    start_store(FLAGS("--ram", "4M"));
    store_text(rank, text);
    assert_ok(load_text(rank, text));
}

static void the_socket_is_for_its_owner_unless_a_group_is_named(void **state)
{
    struct stat file;
    start_store(FLAGS("--ram", "1M"));
    assert_int_equal(stat(world.socket.text, &file), 0);
    assert_int_equal(file.st_mode & 0777, 0600);
    stop_store();
    assert_int_not_equal(stat(world.socket.text, &file), 0);
    start_store(FLAGS("--ram", "1M", "--socket-group", path_format("%u", getgid()).text));
    assert_int_equal(stat(world.socket.text, &file), 0);
    assert_int_equal(file.st_mode & 0777, 0660);
}

static void a_lookup_only_client_maps_nothing(void **state)
{
    world.client = open_client(KVF_CLIENT_LOOKUP_ONLY);
    start_store(FLAGS("--ram", "1M"));
    model = make_small_model();
    assert_int_equal(held_tokens(make_text(model, (struct text){.length = 20})), 0);
    assert_int_equal(count_mappings(getpid(), "kvferry-pool"), 0);
    kvf_pages *pages = NULL;
    assert_error(kvf_pages_register(world.client, model->space,
                                    &KVF_INIT(kvf_pages_params, .layer_count = 1), &pages),
                 KVF_INVALID, "lookup-only");
}

static void another_client_takes_over_an_embedded_store(void **state)
{
    kvf_client *host = NULL;
    assert_ok(try_embedding(world.socket.text, DISK_FLAGS, &host));
    world.client = open_embedded(DISK_FLAGS);
    make_engine();
    store_text(rank, text);
    assert_int_equal(stat_of("clients", NULL), 2);
    uint64_t epoch = stat_of("epoch", NULL);

    kvf_client_close(host);
    EVENTUALLY(kvf_client_flush(world.client, PATIENCE_MS) == KVF_OK)
        ;
    assert_int_not_equal(stat_of("epoch", NULL), epoch);
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(stat_of("hit_tokens", "disk"), LENGTH);
}

static void a_store_that_cannot_be_embedded_is_an_error(void **state)
{
    kvf_client *client = NULL;
    struct path other_socket = path_format("%s/other", world.directory.text);
    assert_error(try_embedding(other_socket.text, FLAGS("--ram", "lots"), &client), KVF_INVALID,
                 "--ram: 'lots'");
    assert_error(try_embedding(world.directory.text, FLAGS("--ram", "1M"), &client), KVF_INVALID,
                 "is not a socket");
    start_store_with_disk("1M", "16M");
    assert_error(try_embedding(other_socket.text, DISK_FLAGS, &client), KVF_BUSY,
                 "in use by another store");
}

static void a_store_killed_fifty_times_starts_again(void **state)
{
    start_store(DISK_FLAGS);
    make_engine();
    store_text(rank, text);
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    size_t descriptor_count = count_entries(getpid(), "fd");
    for (uint32_t round = 1; round <= KILLS; round++) {
        struct text *busy = make_text(model, (struct text){.length = 100, .topic = round});
        kvf_transfer_params params = transfer_of(rank, busy);
        kvf_op *op = NULL;
        rank_fill(rank, busy);
        assert_ok(kvf_store(rank->pages, &params, &op));
        poll(NULL, 0, (int)(round % 3));
        kvf_client_flush(world.client, round % 5);
        signal_store(SIGKILL);
        kvf_op_free(op);
        start_store(DISK_FLAGS);
        restore_text(rank, busy); // whatever survived is right
    }
    assert_int_equal(restore_text(rank, text), LENGTH);
    assert_int_equal(count_entries(getpid(), "fd"), descriptor_count);
    assert_int_equal(count_mappings(getpid(), "kvferry-pool"), 1);
}

static void be_a_worker(void *unused)
{
    pid_t self = getpid();
    prctl(PR_SET_PDEATHSIG, 0);
    alarm(5 * PATIENCE_MS / 1000);
    if (write(STDOUT_FILENO, &self, sizeof self) > 0) {
        pause();
    }
}

// What this program is when it is started as an engine: it embeds or joins the store, forks a
// worker that outlives it, and stores until it is killed.
static void be_an_engine(const char *directory, uint32_t first_topic)
{
    world.socket = path_format("%s/socket", directory);
    world.disks[0] = path_format("%s/disk0", directory);
    world.client = open_embedded(DISK_FLAGS);
    make_engine();
    store_text(rank, text);
    assert_ok(kvf_hold(
        world.client, text->prompt,
        &KVF_INIT(kvf_hold_params, .id = 1, .end_token = LENGTH, .timeout_ms = PATIENCE_MS)));
    assert_ok(kvf_client_flush(world.client, PATIENCE_MS));
    fork_child(be_a_worker, NULL);
    for (uint32_t topic = first_topic;; topic++) {
        store_text(rank, make_text(model, (struct text){.length = 50, .topic = topic}));
    }
}

struct launch {
    int pipe_fds[2];
    struct path first_topic;
};

static void become_engine(void *argument)
{
    struct launch *launch = argument;
    dup2(launch->pipe_fds[1], STDOUT_FILENO);
    execl("/proc/self/exe", "engine", world.directory.text, launch->first_topic.text, NULL);
}

static void end_worker(void *worker)
{
    kill(*(pid_t *)worker, SIGKILL);
    waitpid(*(pid_t *)worker, NULL, 0);
}

static void start_and_kill_engines(void)
{
    static pid_t workers[KILLS];
    prctl(PR_SET_CHILD_SUBREAPER, 1); // the workers become ours to end
    for (uint32_t round = 0; round < KILLS; round++) {
        struct launch launch = {.first_topic = path_format("%u", 1000000 * (round + 1))};
        assert_int_equal(pipe2(launch.pipe_fds, O_CLOEXEC), 0);
        pid_t engine = fork_child(become_engine, &launch);
        close(launch.pipe_fds[1]);
        assert_int_equal(read(launch.pipe_fds[0], &workers[round], sizeof(pid_t)), sizeof(pid_t));
        close(launch.pipe_fds[0]);
        defer(end_worker, &workers[round]);
        assert_int_equal(count_mappings(workers[round], "kvferry-pool"), 0);
        kill(engine, SIGKILL);
        assert_int_equal(waitpid(engine, NULL, 0), engine);
    }
}

static void an_embedding_engine_killed_fifty_times_starts_again(void **state)
{
    start_and_kill_engines();
    start_store(DISK_FLAGS);
    make_engine();
    assert_int_equal(restore_text(rank, text), LENGTH);
}

static void an_engine_killed_fifty_times_leaves_nothing_in_the_store(void **state)
{
    start_store(DISK_FLAGS);
    size_t descriptor_count = count_entries(world.store, "fd");
    start_and_kill_engines();
    assert_nothing_is_pinned();
    EVENTUALLY(stat_of("clients", NULL) == 1)
        ;
    assert_int_equal(count_entries(world.store, "fd"), descriptor_count);
}

int main(int count, char **arguments)
{
    if (strcmp(arguments[0], "engine") == 0) {
        begin_tests(0, NULL);
        be_an_engine(arguments[1], (uint32_t)strtoul(arguments[2], NULL, 10));
    }
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(without_a_store_everything_misses_until_one_comes),
        TEST(the_socket_is_for_its_owner_unless_a_group_is_named),
        TEST(a_lookup_only_client_maps_nothing),
        TEST(another_client_takes_over_an_embedded_store),
        TEST(a_store_that_cannot_be_embedded_is_an_error),
        TEST(a_store_killed_fifty_times_starts_again),
        TEST(an_embedding_engine_killed_fifty_times_starts_again),
        TEST(an_engine_killed_fifty_times_leaves_nothing_in_the_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
