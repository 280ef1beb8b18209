// The contract of transport/transport.h, on each back end and lane. An argument picks the lanes
// whose names hold it, and a second is a pattern for the tests.
#include <dlfcn.h>
#include <glob.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tests/support/transport_rig.h"

enum {
    ENDLESS_READS = 5000, // far more than end before a test has had its say
    BRIEF_LINKS = 100,
};

static const struct transport_piece some = {4096, 8192, 300000};

static void messages_arrive_whole_and_in_order(void **state)
{
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    link_id link = transport_connect(rig.own, peer->address.text);
    struct transport_event up = expect_event(TRANSPORT_LINK_UP, link);
    assert_false(up.is_incoming);
    assert_string_equal(up.address, peer->address.text);
    assert_true(up.node_id != 0 && up.node_id != transport_node_id(rig.own));
    const char *lane = strcmp(rig.params.devices, "lo") == 0 ? "tcp/lo" : "shm";
    assert_string_equal(up.text, path_format("%s %s", rig.params.backend, lane).text);

    const size_t sizes[] = {1, 0, 13, 300000, 7, 70001, 64};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        transport_send(rig.own, link, rig.pattern + i, sizes[i]);
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct transport_event echo = expect_event(TRANSPORT_MESSAGE, link);
        assert_int_equal(echo.message_bytes, sizes[i]);
        assert_int_equal((uintptr_t)echo.message % 8, 0);
        assert_true(memcmp(echo.message, rig.pattern + i, sizes[i]) == 0);
    }
    expect_read(link, &some, 1);
}

static void count_warning(void *count, kvf_log_level level, const char *line)
{
    fprintf(stderr, "%s\n", line);
    *(atomic_int *)count += level == KVF_LOG_WARNING;
}

// UCX only warns of a setting that it does not know, and then runs several times slower.
static void the_library_takes_every_setting(void **state)
{
    static atomic_int warning_count;
    struct peer *peer = peer_start(rig.params);
    warning_count = 0;
    kvf_log_set_handler(count_warning, &warning_count);
    open_own(rig.params);
    expect_read(link_up(peer->address.text), &some, 1);
    kvf_log_set_handler(NULL, NULL);
    assert_int_equal(warning_count, 0);
}

static void expect_read_status(link_id link, struct transport_piece piece, kvf_status status)
{
    assert_ok(transport_read(rig.own, link, &piece, 1, 0));
    assert_int_equal(expect_event(TRANSPORT_READ_ENDED, link).status, status);
}

static void reads_bring_their_pieces_and_nothing_else(void **state)
{
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    link_id link = link_up(peer->address.text);
    const uint64_t end = NODE_MEMORY_BYTES;
    memset(rig.memory, BLANK, end);
    expect_read_status(link, (struct transport_piece){0, end - 1, 2}, KVF_INVALID);
    expect_read_status(link, (struct transport_piece){0, UINT64_MAX, 2}, KVF_INVALID);
    expect_read_status(link, (struct transport_piece){0, 0, 0}, KVF_OK);
    assert_error(transport_read(rig.own, link, &(struct transport_piece){end - 1, 0, 2}, 1, 0),
                 KVF_INVALID, "outside our memory");
    assert_true(is_blank(0, 2) && is_blank(end - 1, 1));

    // Neighbours on both sides, on one side only, and more pieces than are ever in flight.
    struct transport_piece pieces[200] = {
        {1, end - 1, 1},           {3, 5, 4093},    {4096, 4098, 100000}, {104096, 0, 4 * MIB + 3},
        {5 * MIB, 4 * MIB + 3, 9}, {7 * MIB, 0, 0},
    };
    for (size_t i = 6; i < COUNT_OF(pieces); i++) {
        pieces[i] = (struct transport_piece){end - (i - 5) * 4096, i * 8191, 4096};
    }
    expect_read(link, pieces, COUNT_OF(pieces));
    uint64_t large_end = 104096 + 4 * MIB + 3;
    assert_true(is_blank(0, 1) && is_blank(2, 1) && is_blank(large_end, 5 * MIB - large_end));
    assert_true(is_blank(5 * MIB + 9, pieces[COUNT_OF(pieces) - 1].local_offset - 5 * MIB - 9));
}

static void several_reads_share_several_cards(void **state)
{
    bool has_cards = strcmp(rig.params.devices, "lo") == 0;
    struct transport_params params = rig.params;
    params.devices = has_cards ? "lo,lo" : "shm,shm";
    struct peer *peer = peer_start(params);
    params.devices = has_cards ? "lo,lo,lo" : "shm,shm,shm";
    open_own(params);
    struct transport_event up =
        expect_event(TRANSPORT_LINK_UP, transport_connect(rig.own, peer->address.text));
    assert_string_equal(strchr(up.text, ' '), has_cards ? " tcp/lo,lo" : " shm");
    const uint64_t count = 12;
    const uint64_t size = 100000;
    memset(rig.memory, BLANK, count * size);
    for (uint64_t i = 0; i < count; i++) {
        struct transport_piece piece = {i * size, i * size, size};
        assert_ok(transport_read(rig.own, up.link, &piece, 1, i));
    }
    uint64_t ended = 0;
    for (uint64_t i = 0; i < count; i++) {
        struct transport_event event = expect_event(TRANSPORT_READ_ENDED, up.link);
        assert_int_equal(event.status, KVF_OK);
        assert_true(memcmp(rig.memory + event.tag * size, rig.pattern + event.tag * size, size) ==
                    0);
        ended |= (uint64_t)1 << event.tag;
    }
    assert_int_equal(ended, (1 << count) - 1);
}

// Endless reads all land in one place, and several threads may be copying them.
KVF_API const char *race_suppressions(void) __asm__("__tsan_default_suppressions");
const char *race_suppressions(void)
{
    return "race:process_vm_readv";
}

// Over TCP, UCX emulates a one-sided read, and aborts if the reader has gone when it answers. That
// is why no store reads that way: an RDMA card answers by itself.
static bool answering_a_lost_reader_aborts(void)
{
    return rig.params.forces_one_sided && strcmp(rig.params.backend, "ucx") == 0;
}

// Returns once data flows.
static void start_endless_reads(link_id link)
{
    const struct transport_piece pieces[] = {some,           {0, 0, MIB}, {0, 0, 4096}, {0, 0, MIB},
                                             {0, 0, 100000}, {0, 0, MIB}, {0, 0, MIB}};
    for (uint64_t i = 0; i < ENDLESS_READS; i++) {
        assert_ok(transport_read(rig.own, link, pieces, i == 0 ? 1 : COUNT_OF(pieces), i));
    }
    struct transport_event first = expect_event(TRANSPORT_READ_ENDED, link);
    assert_int_equal(first.status, KVF_OK);
    assert_int_equal(first.tag, 0);
}

static void expect_reads_cut_short(link_id link, kvf_status status)
{
    bool has_ended[ENDLESS_READS] = {true};
    struct transport_event event;
    for (size_t i = 1; i < ENDLESS_READS; i++) {
        event = expect_event(TRANSPORT_READ_ENDED, link);
        assert_false(has_ended[event.tag]);
        has_ended[event.tag] = true;
    }
    assert_int_equal(event.status, status);
    expect_event(TRANSPORT_LINK_DOWN, link);
}

static void a_frozen_peer_is_dropped_and_writes_nothing_late(void **state)
{
    struct peer *peer = peer_start(rig.params);
    struct peer *other = peer_start(rig.params);
    open_own(rig.params);
    link_id link = link_up(peer->address.text);
    link_id other_link = link_up(other->address.text);
    start_endless_reads(link);
    peer_signal(peer, SIGSTOP);
    transport_drop(rig.own, link);
    expect_reads_cut_short(link, KVF_CANCELLED);
    expect_read_status(link, some, KVF_UNAVAILABLE);
    expect_read(other_link, &some, 1);
    if (answering_a_lost_reader_aborts()) {
        peer_signal(peer, SIGKILL);
        return;
    }

    memset(rig.memory, BLANK, MIB);
    peer_signal(peer, SIGCONT);
    link = link_up(peer->address.text);
    expect_read(link, &(struct transport_piece){0, 0, 1}, 1);
    assert_true(is_blank(1, MIB - 1));
}

static bool has_files_in_dev_shm(pid_t pid)
{
    glob_t found = {0};
    int result = glob(path_format("/dev/shm/kvferry-%d-*", (int)pid).text, 0, NULL, &found);
    globfree(&found);
    return result != GLOB_NOMATCH;
}

static void a_killed_peer_fails_its_reads_and_comes_back(void **state)
{
    struct peer *peer = peer_start(rig.params);
    struct peer *heir = peer_fork();
    open_own(rig.params);
    link_id link = link_up(peer->address.text);
    expect_echo(link);
    start_endless_reads(link);
    pid_t pid = peer->pid;
    peer_signal(peer, SIGKILL);
    expect_reads_cut_short(link, KVF_UNAVAILABLE);
    assert_false(has_files_in_dev_shm(pid));
    expect_refusal(peer->address.text, "refused");

    struct transport_params params = rig.params;
    params.listen_address = peer->address.text;
    peer_open(heir, params, NULL);
    expect_read(link_up(peer->address.text), &some, 1);
}

static void a_frozen_or_killed_reader_holds_nobody_up(void **state)
{
    if (answering_a_lost_reader_aborts()) {
        skip();
    }
    struct peer *other = peer_start(rig.params);
    struct peer *readers[] = {peer_fork(), peer_fork()};
    open_own(rig.params);
    link_id other_link = link_up(other->address.text);
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        peer_open(readers[i], rig.params, transport_address(rig.own));
        struct transport_event up = expect_event(TRANSPORT_LINK_UP, 0);
        assert_true(up.is_incoming);
        expect_event(TRANSPORT_MESSAGE, up.link);
        expect_read_status(up.link, some, KVF_INVALID); // only the caller reads
        if (i == 0) {
            peer_signal(readers[i], SIGSTOP);
            expect_echo(other_link);
            transport_drop(rig.own, up.link);
        } else {
            peer_signal(readers[i], SIGKILL);
        }
        expect_event(TRANSPORT_LINK_DOWN, up.link);
    }
    expect_read(other_link, &some, 1);
}

// The library may still be connecting when the link is up. Neither survives this when it plays an
// RDMA card over TCP, which no store asks of it.
static void a_link_that_ends_as_it_begins_harms_nobody(void **state)
{
    if (rig.params.forces_one_sided) {
        skip();
    }
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    for (uint32_t round = 0; round < BRIEF_LINKS; round++) {
        link_id link = link_up(peer->address.text);
        bool reads = round % 2 == 0;
        if (reads) {
            assert_ok(transport_read(rig.own, link, &some, 1, 0));
        }
        usleep(round / 2 % 25 * 20);
        transport_drop(rig.own, link);
        if (reads) {
            expect_event(TRANSPORT_READ_ENDED, link);
        }
        expect_event(TRANSPORT_LINK_DOWN, link);
    }
    expect_read(link_up(peer->address.text), &some, 1);
}

static bool is_at_rest(pid_t pid)
{
    clockid_t clock = 0;
    struct timespec before;
    struct timespec after;
    assert_int_equal(clock_getcpuclockid(pid, &clock), 0);
    clock_gettime(clock, &before);
    usleep(30 * 1000);
    clock_gettime(clock, &after);
    return before.tv_sec == after.tv_sec && before.tv_nsec == after.tv_nsec;
}

static void reconnecting_leaks_nothing_and_idling_costs_nothing(void **state)
{
    struct peer *peer = peer_start(rig.params);
    open_own(rig.params);
    const pid_t pids[] = {getpid(), peer->pid};
    size_t counts[2][2];
    for (int round = 0; round < 6; round++) {
        link_id link = link_up(peer->address.text);
        expect_read(link, &some, 1);
        if (round == 0) {
            EVENTUALLY(is_at_rest(peer->pid))
                ;
            for (size_t i = 0; i < COUNT_OF(pids); i++) {
                counts[i][0] = count_entries(pids[i], "fd");
                counts[i][1] = count_entries(pids[i], "map_files");
            }
        }
        for (size_t i = 0; round == 5 && i < COUNT_OF(pids); i++) {
            EVENTUALLY(count_entries(pids[i], "fd") <= counts[i][0])
                ;
            EVENTUALLY(count_entries(pids[i], "map_files") <= counts[i][1])
                ;
        }
        transport_drop(rig.own, link);
        expect_event(TRANSPORT_LINK_DOWN, link);
    }
}

// A library hooks it by writing a jump over its first bytes.
static uint64_t code_of_munmap(void)
{
    uint64_t code = 0;
    memcpy(&code, dlsym(RTLD_NEXT, "munmap"), sizeof code);
    return code;
}

static uint64_t first_code_of_munmap;

static void the_host_keeps_its_signals_and_its_untouched_memory(void **state)
{
    struct peer *peer = peer_start(rig.params);
    struct transport_params params = rig.params;
    params.memory_bytes = 2 * GIB;
    params.memory = mmap(NULL, params.memory_bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(params.memory != MAP_FAILED);
    open_own(params);
    link_id link = link_up(peer->address.text);
    assert_ok(transport_read(rig.own, link, &some, 1, 0));
    assert_int_equal(expect_event(TRANSPORT_READ_ENDED, link).status, KVF_OK);
    const int signals[] = {SIGHUP, SIGINT, SIGTERM, SIGABRT};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        struct sigaction action;
        sigaction(signals[i], NULL, &action);
        assert_true(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
    }
    assert_int_equal(code_of_munmap(), first_code_of_munmap);
    unsigned char is_resident = 1;
    assert_int_equal(mincore((char *)params.memory + GIB, 1, &is_resident), 0);
    assert_int_equal(is_resident & 1, 0);
    transport_close(rig.own);
    rig.own = NULL;
    munmap(params.memory, params.memory_bytes);
}

#define ON_LANE(function)                                                                          \
    cmocka_unit_test_prestate_setup_teardown(function, rig_set_up, rig_tear_down, lane)

static int test_lane(const char *name, struct transport_params *lane)
{
    const struct CMUnitTest tests[] = {
        ON_LANE(messages_arrive_whole_and_in_order),
        ON_LANE(the_library_takes_every_setting),
        ON_LANE(reads_bring_their_pieces_and_nothing_else),
        ON_LANE(several_reads_share_several_cards),
        ON_LANE(a_frozen_peer_is_dropped_and_writes_nothing_late),
        ON_LANE(a_killed_peer_fails_its_reads_and_comes_back),
        ON_LANE(a_frozen_or_killed_reader_holds_nobody_up),
        ON_LANE(a_link_that_ends_as_it_begins_harms_nobody),
        ON_LANE(reconnecting_leaks_nothing_and_idling_costs_nothing),
        ON_LANE(the_host_keeps_its_signals_and_its_untouched_memory),
    };
    print_message("%s\n", name);
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}

int main(int argument_count, char **arguments)
{
    struct transport_params lanes[] = {
        {.backend = "ucx", .devices = "lo"},
        {.backend = "ucx", .devices = "shm", .refuses_tcp = true},
        {.backend = "ucx", .devices = "shm,shm,shm"},
        {.backend = "ucx", .devices = "lo", .forces_one_sided = true},
        {.backend = "libfabric", .devices = "lo"},
        {.backend = "libfabric", .devices = "shm", .refuses_tcp = true},
        {.backend = "libfabric", .devices = "lo", .forces_one_sided = true},
    };
    first_code_of_munmap = code_of_munmap();
    rig_load();
    if (argument_count > 2) {
        cmocka_set_test_filter(arguments[2]);
    }
    int failures = 0;
    for (struct transport_params *lane = lanes; lane < lanes + COUNT_OF(lanes); lane++) {
        struct path name = path_format("%s-%s-%s", lane->backend, lane->devices,
                                       lane->forces_one_sided ? "one-sided" : "plain");
        if (argument_count < 2 || strstr(name.text, arguments[1])) {
            failures += test_lane(name.text, lane);
        }
    }
    return failures;
}
