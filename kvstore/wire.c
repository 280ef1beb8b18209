#include "kvstore/wire.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "base/private_fd.h"
#include "base/status.h"

enum {
    BODY_ALIGNMENT = 8,
    READ_BYTES = 128 << 10
};

union fd_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

const void *message_take(struct message *message, size_t item_bytes, size_t count)
{
    if (count > message->rest_bytes / item_bytes) {
        return NULL;
    }
    const void *items = message->rest;
    message->rest += count * item_bytes;
    message->rest_bytes -= count * item_bytes;
    return items;
}

const char *message_take_text(struct message *message)
{
    size_t size = message->rest_bytes;
    return size > 0 && message->rest[size - 1] == '\0' ? message_take(message, 1, size) : NULL;
}

kvf_status wire_next(const struct buffer *input, size_t *position, struct message *message)
{
    size_t available = input->size - *position;
    if (available < sizeof message->frame) {
        return KVF_PENDING;
    }
    const uint8_t *start = (const uint8_t *)input->data + *position;
    memcpy(&message->frame, start, sizeof message->frame);
    size_t body_bytes = message->frame.body_bytes;
    if (body_bytes > MAX_BODY_BYTES || body_bytes % BODY_ALIGNMENT != 0) {
        return KVF_INVALID;
    }
    if (available - sizeof message->frame < body_bytes) {
        return KVF_PENDING;
    }
    // No reply is pending, and whoever waited for it would wait for good.
    if (message->frame.status == KVF_PENDING || message->frame.status > KVF_DEVICE_ERROR) {
        message->frame.status = KVF_IO_ERROR;
    }
    message->rest = start + sizeof message->frame;
    message->rest_bytes = body_bytes;
    *position += sizeof message->frame + body_bytes;
    return KVF_OK;
}

size_t wire_begin(struct buffer *output, enum message_type type, uint64_t id, kvf_status status)
{
    size_t start = output->size;
    struct frame frame = {.type = (uint16_t)type, .status = (uint16_t)status, .id = id};
    BUFFER_PUSH(output, frame);
    return start;
}

void wire_end(struct buffer *output, size_t start)
{
    static const char zeros[BODY_ALIGNMENT];
    size_t size = output->size - start;
    buffer_append(output, zeros, round_up(size, BODY_ALIGNMENT) - size);
    if (!output->failed) {
        uint32_t body_bytes = (uint32_t)(output->size - start - sizeof(struct frame));
        memcpy((char *)output->data + start, &body_bytes, sizeof body_bytes);
    }
}

void wire_put(struct buffer *output, enum message_type type, uint64_t id, const void *body,
              size_t body_bytes)
{
    size_t start = wire_begin(output, type, id, KVF_OK);
    buffer_append(output, body, body_bytes);
    wire_end(output, start);
}

bool wire_send(int socket_fd, struct buffer *output, int *passed_fd)
{
    if (output->failed || output->size == 0) {
        return !output->failed;
    }
    struct iovec bytes = {output->data, output->size};
    struct msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
    union fd_control control = {.bytes = {0}};
    if (passed_fd && *passed_fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), passed_fd, sizeof(int));
        header.msg_control = &control;
        header.msg_controllen = sizeof control;
    }
    ssize_t sent = sendmsg(socket_fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) {
        return errno == EAGAIN || errno == EINTR;
    }
    if (passed_fd) {
        *passed_fd = -1;
    }
    buffer_drop_front(output, (size_t)sent);
    return true;
}

bool wire_receive(int socket_fd, struct buffer *input, int *received_fd)
{
    struct iovec bytes = {buffer_extend(input, READ_BYTES), READ_BYTES};
    if (!bytes.iov_base) {
        return false;
    }
    union fd_control control;
    struct msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
    if (received_fd) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_LEN(sizeof(int));
    }
    ssize_t received = recvmsg(socket_fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    input->size -= READ_BYTES - (size_t)MAX(received, 0);
    if (received <= 0) {
        return received < 0 && (errno == EAGAIN || errno == EINTR);
    }
    if (received_fd && CMSG_FIRSTHDR(&header) && control.header.cmsg_type == SCM_RIGHTS) {
        close_fd(received_fd);
        memcpy(received_fd, CMSG_DATA(&control.header), sizeof(int));
        private_fd(*received_fd);
    }
    return true;
}

kvf_status wire_address(const char *socket_path, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (!socket_path || *socket_path == '\0') {
        return FAIL(KVF_INVALID,
                    "no socket is named: give its path (--socket) or set KVFERRY_SOCKET");
    }
    size_t length = strlen(socket_path);
    if (length >= sizeof address->sun_path) {
        return FAIL(KVF_INVALID, "the socket path %s has %zu bytes, and Linux allows %zu",
                    socket_path, length, sizeof address->sun_path - 1);
    }
    memcpy(address->sun_path, socket_path, length + 1);
    return KVF_OK;
}
