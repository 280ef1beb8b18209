#include "tests/simulation/os/network.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/simulation/os/descriptors.h"
#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

#define SILENCE_NS (10 * NS_PER_SECOND) // as the transport sets TCP_USER_TIMEOUT

// Bytes; or a connection, for a listener; or with neither, the end of the stream.
struct packet {
    STAILQ_ENTRY(packet) link;
    uint64_t arrival_ns;
    struct socket *caller;
    int passed_fd;
    size_t size;
    size_t taken;
    char bytes[];
};

// Never freed, so the other end can always look at it.
struct socket {
    LIST_ENTRY(socket) link;       // until it is closed
    struct descriptor *descriptor; // NULL before it is accepted, and once it is closed
    const struct process *process;
    struct socket *other;
    struct sockaddr_storage address;
    bool is_listening;
    bool is_closed;
    uint64_t connected_ns;
    uint64_t breaks_ns;
    uint64_t last_arrival_ns;
    STAILQ_HEAD(, packet) packets;
};

static LIST_HEAD(, socket) sockets;
static uint64_t mended_ns[MAX_MACHINES + 1][MAX_MACHINES + 1];

static void update(struct socket *socket)
{
    const struct packet *first = STAILQ_FIRST(&socket->packets);
    if (socket->descriptor) {
        descriptor_set_times(socket->descriptor,
                             MIN(first ? first->arrival_ns : NO_DEADLINE, socket->breaks_ns),
                             MIN(socket->connected_ns, socket->breaks_ns));
    }
}

static void break_at(struct socket *socket, uint64_t time_ns)
{
    socket->breaks_ns = MIN(socket->breaks_ns, time_ns);
    update(socket);
}

uint64_t network_arrival_ns(uint32_t from_machine, uint32_t to_machine)
{
    uint64_t most_ns = from_machine == to_machine ? 50 * NS_PER_US : NS_PER_MS;
    most_ns = fault_strikes(FAULT_LATE_MESSAGE) ? 8 * NS_PER_SECOND : most_ns;
    return MAX(now_ns, mended_ns[from_machine][to_machine]) + draw_scaled(most_ns / 256, most_ns);
}

static struct packet *post(const struct socket *from, struct socket *to, size_t size)
{
    uint64_t arrival_ns = network_arrival_ns(from->process->machine, to->process->machine);
    to->last_arrival_ns = MAX(to->last_arrival_ns, arrival_ns);
    struct packet *packet = own_memory(sizeof *packet + size);
    *packet = (struct packet){.arrival_ns = to->last_arrival_ns, .passed_fd = -1, .size = size};
    STAILQ_INSERT_TAIL(&to->packets, packet, link);
    update(to);
    return packet;
}

static void drop_first(struct socket *socket)
{
    struct packet *packet = STAILQ_FIRST(&socket->packets);
    STAILQ_REMOVE_HEAD(&socket->packets, link);
    if (packet->passed_fd >= 0) {
        real_close(packet->passed_fd);
    }
    real_free(packet);
    update(socket);
}

static void close_socket(void *object)
{
    struct socket *socket = object;
    socket->descriptor = NULL;
    socket->is_closed = true;
    LIST_REMOVE(socket, link);
    if (socket->other) {
        post(socket, socket->other, 0);
    }
    for (const struct packet *first; (first = STAILQ_FIRST(&socket->packets)); drop_first(socket)) {
        if (first->caller) {
            close_socket(first->caller);
        }
    }
}

static struct socket *socket_of(int fd)
{
    ASSERT(descriptor_of(fd)->close == close_socket);
    return descriptor_of(fd)->object;
}

// ---- Sending and receiving ----

REPLACE(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
    thread_preempt();
    struct socket *socket = socket_of(fd);
    struct socket *other = socket->other;
    if (other && fault_strikes(FAULT_RESET)) {
        break_at(socket, now_ns);
        break_at(other, network_arrival_ns(socket->process->machine, other->process->machine));
    }
    if (socket->breaks_ns <= now_ns) {
        return fail_with(ECONNRESET);
    }
    size_t size = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        size += message->msg_iov[i].iov_len;
    }
    size = fault_strikes(FAULT_SHORT_TRANSFER) ? draw_below(size) : size;
    trace_value(size);
    if (size == 0 || !other || other->is_closed) {
        return size > 0 ? (ssize_t)size : fail_with(EAGAIN);
    }
    struct packet *packet = post(socket, other, size);
    for (size_t i = 0, at = 0; at < size; at += message->msg_iov[i++].iov_len) {
        memcpy(packet->bytes + at, message->msg_iov[i].iov_base,
               MIN(message->msg_iov[i].iov_len, size - at));
    }
    if (message->msg_controllen > 0) {
        packet->passed_fd = dup(*(const int *)CMSG_DATA((struct cmsghdr *)message->msg_control));
    }
    return (ssize_t)size;
}

static ssize_t write_socket(int fd, const struct iovec *parts, int count)
{
    return fake_sendmsg(fd, &(struct msghdr){.msg_iov = (void *)parts, .msg_iovlen = count}, 0);
}

REPLACE(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
    struct socket *socket = socket_of(fd);
    struct packet *packet = STAILQ_FIRST(&socket->packets);
    if (socket->descriptor->readable_ns > now_ns || socket->breaks_ns <= now_ns) {
        return fail_with(socket->breaks_ns <= now_ns ? ECONNRESET : EAGAIN);
    }
    struct cmsghdr *control = packet->passed_fd >= 0 ? message->msg_control : NULL;
    message->msg_controllen = control ? CMSG_LEN(sizeof(int)) : 0;
    if (control) {
        *control = (struct cmsghdr){message->msg_controllen, SOL_SOCKET, SCM_RIGHTS};
        *(int *)CMSG_DATA(control) = descriptor_adopt(packet->passed_fd);
        packet->passed_fd = -1;
    }
    size_t size = 0;
    while (packet && packet->size > 0 && packet->arrival_ns <= now_ns && packet->passed_fd < 0 &&
           size < message->msg_iov->iov_len) {
        size_t count = MIN(packet->size - packet->taken, message->msg_iov->iov_len - size);
        memcpy((char *)message->msg_iov->iov_base + size, packet->bytes + packet->taken, count);
        size += count;
        packet->taken += count;
        if (packet->taken == packet->size) {
            drop_first(socket);
        }
        packet = STAILQ_FIRST(&socket->packets);
    }
    return (ssize_t)size;
}

REPLACE(ssize_t, recv, int fd, void *bytes, size_t size, int flags)
{
    return fake_recvmsg(fd, &(struct msghdr){.msg_iov = &(struct iovec){bytes, size}}, flags);
}

REPLACE(int, shutdown, int fd, int how)
{
    struct socket *socket = socket_of(fd);
    post(socket, socket->other, 0);
    return 0;
}

// ---- Connecting ----

static struct socket *new_socket(const struct process *process)
{
    struct socket *socket = own_memory(sizeof *socket);
    *socket = (struct socket){.process = process, .breaks_ns = NO_DEADLINE};
    STAILQ_INIT(&socket->packets);
    LIST_INSERT_HEAD(&sockets, socket, link);
    return socket;
}

static int give_descriptor(struct socket *socket)
{
    int fd = descriptor_open();
    socket->descriptor = descriptor_of(fd);
    socket->descriptor->object = socket;
    socket->descriptor->write = write_socket;
    socket->descriptor->close = close_socket;
    update(socket);
    return fd;
}

REPLACE(int, socket, int family, int type, int protocol)
{
    return fault_strikes(FAULT_NO_RESOURCE) ? fail_with(EMFILE)
                                            : give_descriptor(new_socket(this_process()));
}

// The store sets who may open its socket's file, so there has to be one.
REPLACE(int, bind, int fd, const struct sockaddr_un *address, socklen_t size)
{
    memcpy(&socket_of(fd)->address, address, size);
    return address->sun_family == AF_UNIX ? mknod(address->sun_path, S_IFSOCK | 0600, 0) : 0;
}

REPLACE(int, listen, int fd, int backlog)
{
    socket_of(fd)->is_listening = true;
    return 0;
}

REPLACE(int, connect, int fd, const struct sockaddr *address, socklen_t size)
{
    struct socket *socket = socket_of(fd);
    struct socket *listener = LIST_FIRST(&sockets);
    while (listener && !(listener->is_listening && !memcmp(&listener->address, address, size))) {
        listener = LIST_NEXT(listener, link);
    }
    if (!listener) {
        return fail_with(ECONNREFUSED);
    }
    struct packet *knock = post(socket, listener, 0);
    knock->caller = socket->other = new_socket(listener->process);
    socket->other->other = socket;
    socket->connected_ns = knock->arrival_ns;
    update(socket);
    return address->sa_family == AF_UNIX ? 0 : fail_with(EINPROGRESS);
}

REPLACE(int, accept4, int fd, struct sockaddr *address, socklen_t *size, int flags)
{
    struct socket *listener = socket_of(fd);
    if (fault_strikes(FAULT_NO_RESOURCE)) {
        return fail_with(EMFILE);
    }
    ASSERT(listener->descriptor->readable_ns <= now_ns);
    struct socket *socket = STAILQ_FIRST(&listener->packets)->caller;
    drop_first(listener);
    if (address) {
        memcpy(address, &listener->address, *size);
    }
    return give_descriptor(socket);
}

REPLACE(int, getsockname, int fd, struct sockaddr *address, socklen_t *size)
{
    memcpy(address, &socket_of(fd)->address, *size);
    return 0;
}

REPLACE(int, setsockopt, int fd, int level, int name, const void *value, socklen_t size)
{
    return 0;
}

REPLACE(int, getsockopt, int fd, int level, int name, int *value, socklen_t *size)
{
    const struct socket *socket = socket_of(fd);
    if (name == SO_ERROR) {
        *value = socket->breaks_ns <= now_ns ? ETIMEDOUT : 0;
    } else if (name == SO_PEERPIDFD) {
        *value = descriptor_open();
        descriptor_of(*value)->watched = socket->other->process;
        descriptor_of(*value)->readable_ns = socket->other->process->has_ended ? 0 : NO_DEADLINE;
    }
    return 0;
}

// ---- Trouble between machines ----

void network_cut(uint32_t from_machine, uint32_t to_machine, uint64_t duration_ns)
{
    uint64_t *end_ns = &mended_ns[from_machine][to_machine];
    *end_ns = MAX(*end_ns, now_ns + duration_ns);
    struct socket *socket;
    LIST_FOREACH(socket, &sockets, link) {
        if (duration_ns > SILENCE_NS && socket->other && socket->process->machine == from_machine &&
            socket->other->process->machine == to_machine) {
            break_at(socket, now_ns + draw_between(SILENCE_NS / 2, SILENCE_NS));
            break_at(socket->other, now_ns + draw_between(SILENCE_NS / 2, SILENCE_NS));
        }
    }
}

void network_lose_power(uint32_t machine)
{
    struct socket *socket;
    LIST_FOREACH(socket, &sockets, link) {
        struct socket *other = socket->other;
        if (other && socket->process->machine == machine && other->process->machine != machine) {
            break_at(other, now_ns + draw_scaled(100 * NS_PER_MS, SILENCE_NS));
            socket->other = NULL;
        }
    }
}
