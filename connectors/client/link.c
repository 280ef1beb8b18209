// The connection to the store, and the thread that keeps it: it reads replies, watches deadlines,
// and when the store goes it drains, reconnects, or hosts one itself.
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"
#include "connectors/client/client.h"
#include "connectors/transfer/op.h"
#include "kvstore/server.h"

// After this long, requests to a silent store fail at once, and no longer cost their timeout.
#define SILENCE_NS NS_PER_SECOND

enum {
    HELLO_TIMEOUT_MS = 2000,
    FIRST_RETRY_MS = 5,
    LONGEST_RETRY_MS = 200,
    HOSTING_RETRY_MS = 2000,    // after hosting has failed
    OTHER_HOST_WAIT_MS = 60000, // for a store that has the lock and is opening or flushing
};

kvf_status link_status(const kvf_client *client)
{
    if (!client->connected) {
        return FAIL(KVF_UNAVAILABLE, "no store is connected at %s", client->address.sun_path);
    }
    if (client->silent_since_ns != 0 && clock_now_ns() > client->silent_since_ns + SILENCE_NS) {
        return FAIL(KVF_TIMEOUT, "the store at %s has stopped answering", client->address.sun_path);
    }
    return KVF_OK;
}

void link_send(kvf_client *client)
{
    if (!client->connected || client->awaits_writable) {
        return;
    }
    // After a failure the link's thread meets the same one, and drops the connection.
    if (!wire_send(client->socket_fd, &client->output, NULL) || client->output.size > 0) {
        client->awaits_writable = true;
        wakeup_send(client->wakeup_fd);
    }
}

void link_wake_by(kvf_client *client, uint64_t deadline_ns)
{
    if (deadline_ns < client->link_wakes_ns) {
        client->link_wakes_ns = deadline_ns;
        wakeup_send(client->wakeup_fd);
    }
}

// ---- Connecting ----

static kvf_status await_hello(kvf_client *client, int fd, int *pool_fd, struct message *reply)
{
    uint64_t deadline_ns = deadline_after_ms(HELLO_TIMEOUT_MS);
    size_t position = 0;
    kvf_status status = KVF_PENDING;
    while ((status = wire_next(&client->input, &position, reply)) == KVF_PENDING) {
        struct pollfd readable = {fd, POLLIN, 0};
        if (poll(&readable, 1, (int)ms_until(deadline_ns)) == 0 ||
            !wire_receive(fd, &client->input, pool_fd)) {
            return FAIL(KVF_UNAVAILABLE, "the store at %s does not answer",
                        client->address.sun_path);
        }
    }
    if (status != KVF_OK || reply->frame.type != MESSAGE_HELLO) {
        return FAIL(KVF_UNSUPPORTED, "%s is not a kvferry store", client->address.sun_path);
    }
    if (reply->frame.status != KVF_OK) {
        const char *why = message_take_text(reply);
        return FAIL(KVF_UNSUPPORTED, "%s", why ? why : "the store refuses this client");
    }
    return KVF_OK;
}

static kvf_status greet(kvf_client *client, int fd, int *pool_fd)
{
    if (fd < 0 || connect(fd, (struct sockaddr *)&client->address, sizeof client->address) != 0) {
        return FAIL(KVF_UNAVAILABLE, "no store answers at %s: %s", client->address.sun_path,
                    error_text(errno));
    }
    bool wants_pool = !(client->flags & KVF_CLIENT_LOOKUP_ONLY);
    struct hello_request request = {PROTOCOL_MAGIC, PROTOCOL_VERSION, PROTOCOL_VERSION, wants_pool};
    struct buffer output = {0};
    wire_put(&output, MESSAGE_HELLO, 0, &request, sizeof request);
    wire_send(fd, &output, NULL); // a failure shows as a missing reply
    buffer_free(&output);

    struct message reply;
    TRY(await_hello(client, fd, pool_fd, &reply));
    const struct hello_reply *hello = MESSAGE_TAKE(&reply, struct hello_reply, 1);
    if (!hello || hello->version != PROTOCOL_VERSION) {
        return FAIL(KVF_UNSUPPORTED, "%s is not a kvferry store", client->address.sun_path);
    }
    return wants_pool ? mapping_attach(client, *pool_fd, hello) : KVF_OK;
}

static kvf_status try_to_connect(kvf_client *client)
{
    int fd = private_fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    int pool_fd = -1;
    kvf_status status = greet(client, fd, &pool_fd);
    buffer_clear(&client->input);
    close_fd(&pool_fd);
    if (status != KVF_OK) {
        close_fd(&fd);
        return status;
    }
    pthread_mutex_lock(&client->lock);
    client->socket_fd = fd;
    client->connected = true;
    if (client->flags & KVF_CLIENT_WATCH) {
        wire_put(&client->output, MESSAGE_WATCH, 0, NULL, 0);
        link_send(client);
    }
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    return KVF_OK;
}

// KVF_PENDING if another process is about to serve the socket.
static kvf_status connect_or_host(kvf_client *client, bool may_host)
{
    kvf_status status = try_to_connect(client);
    if (status != KVF_UNAVAILABLE || !may_host || client->hosted) {
        return status;
    }
    TRY(server_start(&client->store_config, &client->hosted));
    return try_to_connect(client);
}

// False if the client is closing.
static bool pause_link(kvf_client *client, uint32_t pause_ms)
{
    uint64_t deadline_ns = deadline_after_ms(pause_ms);
    pthread_mutex_lock(&client->lock);
    while (!client->closing && condition_wait_until(&client->changed, &client->lock, deadline_ns)) {
    }
    bool goes_on = !client->closing;
    pthread_mutex_unlock(&client->lock);
    return goes_on;
}

static bool reconnect(kvf_client *client)
{
    kvf_status logged = KVF_UNAVAILABLE;
    uint64_t may_host_ns = client->flags & KVF_CLIENT_EMBED ? 0 : NO_DEADLINE;
    for (uint32_t pause_ms = FIRST_RETRY_MS; pause_link(client, pause_ms);
         pause_ms = MIN(2 * pause_ms, LONGEST_RETRY_MS)) {
        bool may_host = clock_now_ns() >= may_host_ns;
        kvf_status status = connect_or_host(client, may_host);
        if (status == KVF_OK) {
            LOG_INFO("connected to the store at %s", client->address.sun_path);
            return true;
        }
        if (status != KVF_UNAVAILABLE && status != KVF_PENDING) {
            may_host_ns = may_host ? deadline_after_ms(HOSTING_RETRY_MS) : may_host_ns;
            if (status != logged) {
                LOG_WARNING("%s. Going on without a cache", kvf_last_error());
            }
            logged = status;
        }
    }
    return false;
}

// ---- While connected ----

static bool take_replies(kvf_client *client)
{
    size_t position = 0;
    struct message reply;
    kvf_status status = KVF_OK;
    while ((status = wire_next(&client->input, &position, &reply)) == KVF_OK) {
        client->silent_since_ns = 0;
        uint16_t type = reply.frame.type;
        if (type == MESSAGE_RESERVE || type == MESSAGE_PUBLISH || type == MESSAGE_FETCH) {
            ops_take_reply(client, &reply);
        } else if (type == MESSAGE_HANDOFF_GIVE || type == MESSAGE_HANDOFF_TAKE) {
            handoffs_take_news(client, &reply);
        } else if (type == MESSAGE_WATCH) {
            changes_take_notice(client, &reply);
        } else {
            calls_take_reply(client, &reply);
        }
    }
    buffer_drop_front(&client->input, position);
    return status == KVF_PENDING;
}

// Returns, with the lock held as it was on entry, when the connection is lost or the client closes.
static void exchange(kvf_client *client)
{
    bool is_alive = true;
    while (is_alive && !client->closing) {
        uint64_t now_ns = clock_now_ns();
        if (now_ns >= client->link_wakes_ns) {
            client->link_wakes_ns = ops_end_overdue(client, now_ns);
        }
        ops_ask(client);
        is_alive = wire_send(client->socket_fd, &client->output, NULL);
        client->awaits_writable = client->output.size > 0;
        struct pollfd watched[] = {
            {client->socket_fd, (short)(POLLIN | (client->awaits_writable ? POLLOUT : 0)), 0},
            {client->wakeup_fd, POLLIN, 0},
        };
        uint32_t wait_ms = is_alive ? ms_until(client->link_wakes_ns) : 0;
        struct complaint complaint = client->complaint;
        client->complaint.text[0] = '\0';
        pthread_mutex_unlock(&client->lock);

        if (complaint.text[0] != '\0') {
            LOG_WARNING("%s", complaint.text);
        }
        poll(watched, COUNT_OF(watched), (int)wait_ms);
        if (watched[1].revents != 0) {
            wakeup_clear(client->wakeup_fd);
        }
        if (watched[0].revents & ~POLLOUT) {
            is_alive &= wire_receive(watched[0].fd, &client->input, NULL);
        }
        pthread_mutex_lock(&client->lock);
        is_alive &= take_replies(client);
    }
}

// The socket closes last: the store takes that to mean that we touch its pool no more.
static bool run_connection(kvf_client *client)
{
    pthread_mutex_lock(&client->lock);
    exchange(client);
    client_note_purges(client); // the next store may not know of them
    client->connected = false;
    calls_fail(client);
    handoffs_fail(client);
    changes_lose(client);
    ops_drain(client, NULL, KVF_UNAVAILABLE);
    wire_send(client->socket_fd, &client->output, NULL);
    close_fd(&client->socket_fd);
    buffer_clear(&client->output);
    client->awaits_writable = false;
    client->silent_since_ns = 0;
    bool was_lost = !client->closing;
    pthread_mutex_unlock(&client->lock);
    buffer_clear(&client->input);
    mapping_detach(client);
    if (was_lost) {
        LOG_WARNING("lost the store at %s: going on without a cache until it is back",
                    client->address.sun_path);
    }
    return was_lost;
}

static void *run_link(void *argument)
{
    kvf_client *client = argument;
    while ((kvf_client_connected(client) || reconnect(client)) && run_connection(client)) {
    }
    return NULL;
}

kvf_status link_start(kvf_client *client)
{
    bool embeds = client->flags & KVF_CLIENT_EMBED;
    uint64_t deadline_ns = deadline_after_ms(OTHER_HOST_WAIT_MS);
    kvf_status status = connect_or_host(client, embeds);
    while (status == KVF_PENDING && clock_now_ns() < deadline_ns) {
        pause_link(client, 2 * FIRST_RETRY_MS);
        status = connect_or_host(client, embeds);
    }
    status = status == KVF_PENDING
                 ? FAIL(KVF_UNAVAILABLE, "%s, but does not answer", kvf_last_error())
                 : status;
    // A store that cannot be hosted is the caller's mistake; one that is absent is only a miss.
    bool is_fatal =
        (client->flags & KVF_CLIENT_REQUIRE_STORE) || (embeds && status != KVF_UNAVAILABLE);
    if (status != KVF_OK && is_fatal) {
        return status;
    }
    if (status != KVF_OK) {
        LOG_WARNING("%s. Going on without a cache for now", kvf_last_error());
    }
    TRY(thread_start(&client->link_thread, "kvf-link", run_link, client));
    client->has_link_thread = true;
    return KVF_OK;
}

void link_stop(kvf_client *client)
{
    pthread_mutex_lock(&client->lock);
    client->closing = true;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    if (client->has_link_thread) {
        wakeup_send(client->wakeup_fd);
        pthread_join(client->link_thread, NULL);
    } else if (client->connected) {
        run_connection(client);
    }
    if (client->hosted && server_stop(client->hosted) != KVF_OK) {
        LOG_ERROR("%s", kvf_last_error());
    }
}
