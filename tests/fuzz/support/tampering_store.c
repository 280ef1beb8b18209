#include "tests/fuzz/support/tampering_store.h"

#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "tests/fuzz/support/node.h"

enum {
    SILENCE_MS = 5
};

static struct tamperer {
    struct input script;
    pthread_t thread;
    int listener_fd;
    unsigned reply_count;
    bool has_tampered;
    struct buffer output;
} tamperer;

static void change(struct buffer *reply, struct cue cue, struct input bytes)
{
    size_t body_bytes = reply->size - sizeof(struct frame);
    size_t place = cue.action == OVERWRITE_FRAME
                       ? 2 * cue.type % sizeof(struct frame)
                       : sizeof(struct frame) + MIN(2U * cue.type, body_bytes);
    if (cue.action == REPEAT) {
        buffer_append(&tamperer.output, reply->data, reply->size);
    } else if (cue.action == REPLACE_END) {
        reply->size = place;
        buffer_append(reply, bytes.bytes, bytes.size);
        wire_end(reply, 0);
    } else {
        take_bytes(&bytes, (char *)reply->data + place, MIN(bytes.size, reply->size - place));
    }
    tamperer.has_tampered = true;
}

static void pass_on(const struct message *sound)
{
    struct buffer reply = {0};
    BUFFER_PUSH(&reply, sound->frame);
    buffer_append(&reply, sound->rest, sound->rest_bytes);
    struct cue cue;
    struct input bytes;
    for (struct input script = tamperer.script; take_step(&script, &cue, &bytes);) {
        cue.action %= TAMPERINGS;
        if (cue.id == tamperer.reply_count) {
            change(&reply, cue, bytes);
        }
    }
    tamperer.reply_count++;
    buffer_append(&tamperer.output, reply.data, reply.size);
    buffer_free(&reply);
}

// False once the client is gone, or has sent what no sound client does.
static bool serve(struct store *store, struct session *session, int fd, struct buffer *input)
{
    if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, tamperer.has_tampered ? SILENCE_MS : -1) != 1 ||
        !wire_receive(fd, input, NULL)) {
        return false;
    }
    size_t position = 0;
    struct message message;
    while (wire_next(input, &position, &message) == KVF_OK) {
        if (!store_handle(store, session, &message)) {
            ASSERT(tamperer.has_tampered);
            return false;
        }
        store_advance(store);
    }
    buffer_drop_front(input, position);
    for (position = 0; wire_next(&session->output, &position, &message) == KVF_OK;) {
        pass_on(&message);
    }
    buffer_clear(&session->output);
    return wire_send(fd, &tamperer.output, &session->passed_fd);
}

static void ignore_output(struct session *session)
{
}

static void *run_store(void *unused)
{
    struct store_config config = node_config();
    config.compresses = 1U << KVF_MEMORY_HOST;
    struct store *store = NULL;
    ASSERT(store_open(&config, -1, &store) == KVF_OK);
    int fd = accept4(tamperer.listener_fd, NULL, NULL, SOCK_CLOEXEC);
    ASSERT(fd >= 0);
    close_fd(&tamperer.listener_fd);
    struct session session = {.on_output = ignore_output};
    struct buffer input = {0};
    store_begin_session(store, &session);
    while (serve(store, &session, fd, &input)) {
    }
    close_fd(&fd);
    store_end_session(store, &session);
    store_close(store);
    buffer_free(&input);
    return NULL;
}

void tampering_store_start(struct input script)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    tamperer = (struct tamperer){script, .listener_fd = fd};
    struct sockaddr_un address;
    ASSERT(wire_address(scratch_path(TAMPERING_SOCKET).text, &address) == KVF_OK);
    unlink(address.sun_path);
    ASSERT(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
    ASSERT(pthread_create(&tamperer.thread, NULL, run_store, NULL) == 0);
}

void tampering_store_stop(void)
{
    pthread_join(tamperer.thread, NULL);
    buffer_free(&tamperer.output);
}
