#include "tests/support/transport_rig.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/thread.h"
#include "transport/manners.h"

struct order {
    struct transport_params params;
    struct address_text listen_address;
    struct address_text callee;
};

struct transport_rig rig;

// Unwatched, or every fork would carry the thread sanitizer's record of it.
__attribute__((no_sanitize("thread"))) static void fill(uint64_t *words, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        words[i] = (i + 1) * 0x9E3779B97F4A7C15;
    }
}

void rig_load(void)
{
    static _Alignas(4096) uint8_t memory[NODE_MEMORY_BYTES];
    static _Alignas(4096) uint64_t pattern[NODE_MEMORY_BYTES / sizeof(uint64_t)];
    fill(pattern, COUNT_OF(pattern));
    rig.memory = memory;
    rig.pattern = (uint8_t *)pattern;
    setenv("FI_PROVIDER", "net,tcp,shm", 1); // looking for the others takes long
}

int rig_set_up(void **state)
{
    rig.params = *(const struct transport_params *)*state;
    rig.params.listen_address = "127.0.0.1:0";
    rig.params.lowest_version = 1;
    rig.params.highest_version = 2;
    rig.params.memory = rig.memory;
    rig.params.memory_bytes = NODE_MEMORY_BYTES;
    rig.params.wakeup_fd = private_fd(eventfd(0, EFD_NONBLOCK));
    rig.directory = path_format("/tmp/kvferry-transport-XXXXXX");
    assert_non_null(mkdtemp(rig.directory.text));
    return 0;
}

int rig_tear_down(void **state)
{
    transport_close(rig.own);
    rig.own = NULL;
    int failures = 0;
    for (struct peer *peer = rig.peers; peer < rig.peers + COUNT_OF(rig.peers); peer++) {
        if (peer->pid > 0) {
            kill(peer->pid, SIGCONT);
            close_fd(&peer->fd);
            int status = -1;
            waitpid(peer->pid, &status, 0);
            failures += status != 0;
        }
        *peer = (struct peer){0};
    }
    close_fd(&rig.params.wakeup_fd);
    remove_tree(rig.directory.text);
    return -failures;
}

static void answer_events(struct transport *transport, bool reads)
{
    const struct transport_piece piece = {.size_bytes = MIB};
    struct transport_event event;
    while (transport_next_event(transport, &event)) {
        bool has_read = event.kind == TRANSPORT_READ_ENDED && event.status == KVF_OK;
        if (event.kind == TRANSPORT_MESSAGE) {
            transport_send(transport, event.link, event.message, event.message_bytes);
        } else if (reads && event.kind == TRANSPORT_LINK_UP) {
            transport_read(transport, event.link, &piece, 1, 1);
            transport_read(transport, event.link, &piece, 1, 0);
        } else if (has_read) {
            transport_read(transport, event.link, &piece, 1, 0);
        }
        if (has_read && event.tag == 1) {
            transport_send(transport, event.link, "reading", sizeof "reading");
        }
    }
}

// Until the test closes its end of `fd`.
static int run_peer(int fd)
{
    struct order order;
    if (read(fd, &order, sizeof order) != sizeof order) {
        return 0;
    }
    order.params.listen_address = order.listen_address.text;
    order.params.memory = rig.pattern;
    order.params.wakeup_fd = eventfd(0, EFD_NONBLOCK);
    struct transport *transport = NULL;
    if (transport_open(&order.params, &transport) != KVF_OK) {
        fprintf(stderr, "a peer cannot start: %s\n", kvf_last_error());
        return 1;
    }
    send(fd, transport_address(transport), strlen(transport_address(transport)) + 1, 0);
    bool reads = order.callee.text[0] != '\0';
    if (reads) {
        transport_connect(transport, order.callee.text);
    }
    struct pollfd waits[] = {{fd, POLLIN, 0}, {order.params.wakeup_fd, POLLIN, 0}};
    while (waits[0].revents == 0) {
        poll(waits, COUNT_OF(waits), -1);
        wakeup_clear(order.params.wakeup_fd);
        answer_events(transport, reads);
    }
    transport_close(transport);
    return 0;
}

static void need_backend(const char *name)
{
    const struct backend *backend = NULL;
    if (backend_load(name, false, &backend) != KVF_OK) {
        print_message("%s\n", kvf_last_error());
        skip();
    }
}

struct peer *peer_fork(void)
{
    need_backend(rig.params.backend);
    assert_null(rig.own);
    struct peer *peer = rig.peers;
    while (peer->pid != 0) {
        peer++;
    }
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    peer->fd = private_fd(ends[0]);
    fflush(NULL);
    peer->pid = fork();
    if (peer->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        prctl(PR_SET_PTRACER, getppid()); // for process_vm_readv under Yama
        signal(SIGSEGV, SIG_DFL);         // cmocka's handler would run the other tests here
        _exit(run_peer(ends[1]));         // the test plays both roles, so its leak check is enough
    }
    close(ends[1]);
    assert_true(peer->pid > 0);
    return peer;
}

void peer_open(struct peer *peer, struct transport_params params, const char *callee)
{
    struct order order = {.params = params};
    snprintf(order.listen_address.text, TRANSPORT_ADDRESS_BYTES, "%s", params.listen_address);
    snprintf(order.callee.text, TRANSPORT_ADDRESS_BYTES, "%s", callee ? callee : "");
    assert_int_equal(write(peer->fd, &order, sizeof order), sizeof order);
    assert_true(read(peer->fd, &peer->address, sizeof peer->address) > 0);
}

struct peer *peer_start(struct transport_params params)
{
    need_backend(params.backend);
    struct peer *peer = peer_fork();
    peer_open(peer, params, NULL);
    return peer;
}

void peer_signal(struct peer *peer, int signal_number)
{
    assert_true(peer->pid > 0);
    assert_int_equal(kill(peer->pid, signal_number), 0);
    assert_int_equal(waitpid(peer->pid, NULL, WUNTRACED | WCONTINUED), peer->pid);
    if (signal_number == SIGKILL) {
        close_fd(&peer->fd);
        peer->pid = -1;
    }
}

void open_own(struct transport_params params)
{
    need_backend(params.backend);
    transport_close(rig.own);
    rig.own = NULL;
    assert_ok(transport_open(&params, &rig.own));
}

static struct transport_event next_event(void)
{
    struct transport_event event;
    while (!transport_next_event(rig.own, &event)) {
        struct pollfd wait = {rig.params.wakeup_fd, POLLIN, 0};
        assert_int_equal(poll(&wait, 1, PATIENCE_MS), 1);
        wakeup_clear(rig.params.wakeup_fd);
    }
    return event;
}

struct transport_event expect_event(enum transport_event_kind kind, link_id link)
{
    struct transport_event event = next_event();
    if (event.kind != kind || (link != 0 && event.link != link)) {
        fail_msg("expected event %d of link %d, and got %d of link %d (%s)", kind, (int)link,
                 event.kind, (int)event.link, event.text);
    }
    return event;
}

link_id link_up(const char *address)
{
    return expect_event(TRANSPORT_LINK_UP, transport_connect(rig.own, address)).link;
}

void expect_refusal(const char *address, const char *words)
{
    link_id link = transport_connect(rig.own, address);
    check_text(expect_event(TRANSPORT_LINK_DOWN, link).text, words, __FILE__, __LINE__);
}

void expect_echo(link_id link)
{
    transport_send(rig.own, link, "hello", sizeof "hello");
    assert_string_equal(expect_event(TRANSPORT_MESSAGE, link).message, "hello");
}

void expect_read(link_id link, const struct transport_piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        memset(rig.memory + pieces[i].local_offset, BLANK, pieces[i].size_bytes);
    }
    assert_ok(transport_read(rig.own, link, pieces, count, 77));
    struct transport_event event = expect_event(TRANSPORT_READ_ENDED, link);
    if (event.status != KVF_OK) {
        fail_msg("the read failed: %s", next_event().text);
    }
    assert_int_equal(event.tag, 77);
    for (size_t i = 0; i < count; i++) {
        assert_true(memcmp(rig.memory + pieces[i].local_offset,
                           rig.pattern + pieces[i].remote_offset, pieces[i].size_bytes) == 0);
    }
}

bool is_blank(uint64_t offset, uint64_t size_bytes)
{
    const uint8_t *start = rig.memory + offset;
    return *start == BLANK && memcmp(start, start + 1, size_bytes - 1) == 0;
}

const char *write_key_file(const char *name, const char *text)
{
    static struct path paths[8];
    static size_t count;
    struct path *path = &paths[count++ % COUNT_OF(paths)];
    *path = path_format("%s/%s", rig.directory.text, name);
    assert_ok(write_text_file(path->text, text));
    return path->text;
}
