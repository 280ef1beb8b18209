// The module's table, and the thread that stays registered, through whichever endpoint works.
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>

#include <curl/curl.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "kvstore/peers/etcd/registry.h"

enum {
    // A silent etcd is noticed within half a lease, which leaves time to try another endpoint.
    RENEWALS_PER_LEASE = 4,
    SHORTEST_TIMEOUT_MS = 500,
    LONGEST_TIMEOUT_MS = 5000,
    LEAVE_TIMEOUT_MS = 1000,
    PAUSE_AFTER_LOSS_MS = 100,
    PAUSE_PER_FAILURE_MS = 10,
    LONGEST_PAUSE_MS = 1000,
    LINE_BYTES = 1536,
};

struct membership {
    struct etcd_settings settings;
    void (*log)(kvf_log_level level, const char *line);
    int wakeup_fd;
    uint32_t renewal_ms;
    uint32_t timeout_ms;
    uint32_t grace_ms;
    pthread_t thread;

    // The thread's own.
    struct registry registry;
    size_t endpoint;
    size_t failure_count;                    // of attempts in a row
    uint32_t logged_troubles[MAX_ENDPOINTS]; // a bit for each status, until the endpoint works
    bool has_logged_stray_key;

    // From the thread to the caller.
    _Atomic(char *) news;
    atomic_bool is_connected;
};

PRINTF_LIKE(3)
static void say(const struct membership *membership, kvf_log_level level, const char *format, ...)
{
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    membership->log(level, line);
}

static const struct endpoint *endpoint_of(const struct membership *membership)
{
    return &membership->settings.endpoints[membership->endpoint];
}

static void set_connected(struct membership *membership, bool is_connected)
{
    if (atomic_exchange(&membership->is_connected, is_connected) != is_connected) {
        wakeup_send(membership->wakeup_fd);
    }
}

static void publish(struct membership *membership)
{
    struct registry *registry = &membership->registry;
    if (registry->has_met_stray_key && !membership->has_logged_stray_key) {
        membership->has_logged_stray_key = true;
        say(membership, KVF_LOG_WARNING,
            "passing over a key under %s in etcd that is no address: delete it, or choose another "
            "--etcd-prefix",
            membership->settings.folder);
    }
    char *text = registry->roster.has_changed ? roster_text(&registry->roster) : NULL;
    if (text) {
        registry->roster.has_changed = false;
        free(atomic_exchange(&membership->news, text));
        wakeup_send(membership->wakeup_fd);
    }
}

static void note_failure(struct membership *membership, kvf_status status)
{
    uint32_t *logged = &membership->logged_troubles[membership->endpoint];
    if (!(*logged & (1U << status))) {
        *logged |= 1U << status;
        say(membership, KVF_LOG_WARNING,
            "cannot use etcd at %s: %s. Known peers stay, and we keep trying",
            endpoint_of(membership)->url, kvf_last_error());
    }
    if (++membership->failure_count >= membership->settings.endpoint_count) {
        // An outage does not count against those that had yet to register again.
        roster_keep_all(&membership->registry.roster);
        set_connected(membership, false);
    }
}

static void note_success(struct membership *membership)
{
    bool is_news = !membership->is_connected || membership->failure_count > 0;
    say(membership, is_news ? KVF_LOG_INFO : KVF_LOG_DEBUG, "registered as %s%s in etcd at %s",
        membership->settings.folder, membership->settings.own_address,
        endpoint_of(membership)->url);
    membership->failure_count = 0;
    membership->logged_troubles[membership->endpoint] = 0;
    publish(membership);
    set_connected(membership, true);
}

// Renews the lease and follows the watch until either fails.
static kvf_status stay_registered(struct membership *membership, uint64_t renewal_ns)
{
    struct registry *registry = &membership->registry;
    for (;;) {
        if (clock_now_ns() >= renewal_ns) {
            renewal_ns = deadline_after_ms(membership->renewal_ms);
            TRY(registry_renew(registry));
        }
        uint64_t expiry_ns = roster_expire(&registry->roster, clock_now_ns());
        publish(membership);
        kvf_status status = registry_follow(registry, MIN(renewal_ns, expiry_ns));
        if (status != KVF_OK && status != KVF_PENDING) {
            return status;
        }
    }
}

// Uses the present endpoint for as long as it works, and returns why it no longer does.
static kvf_status use_endpoint(struct membership *membership)
{
    struct registry *registry = &membership->registry;
    uint64_t renewal_ns = deadline_after_ms(membership->renewal_ms);
    kvf_status status = registry_enter(registry);
    if (status == KVF_OK) {
        status = registry_watch(registry, membership->grace_ms, membership->timeout_ms);
    }
    if (status != KVF_OK) {
        if (status != KVF_CANCELLED) {
            note_failure(membership, status);
        }
        return status;
    }
    note_success(membership);
    status = stay_registered(membership, renewal_ns);
    if (status == KVF_MISS) {
        say(membership, KVF_LOG_WARNING,
            "registering in etcd again, as %s: if this recurs, check that neither etcd nor this "
            "node stalls, and that no other node has the address %s",
            kvf_last_error(), membership->settings.own_address);
    } else if (status != KVF_CANCELLED) {
        // Proxies cut quiet connections. It is a trouble only if the next attempt fails.
        say(membership, KVF_LOG_DEBUG, "lost etcd at %s: %s", endpoint_of(membership)->url,
            kvf_last_error());
    }
    return status;
}

static uint32_t choose_pause_ms(const struct membership *membership)
{
    size_t pause_ms = membership->failure_count > 0
                          ? membership->failure_count * PAUSE_PER_FAILURE_MS
                          : PAUSE_AFTER_LOSS_MS;
    return (uint32_t)MIN(pause_ms, MIN(membership->renewal_ms / 2, LONGEST_PAUSE_MS));
}

static void *run(void *argument)
{
    struct membership *membership = argument;
    struct gateway *gateway = membership->registry.gateway;
    gateway_aim(gateway, endpoint_of(membership), membership->timeout_ms);
    for (kvf_status status; (status = use_endpoint(membership)) != KVF_CANCELLED;) {
        if (status != KVF_MISS) {
            membership->endpoint = (membership->endpoint + 1) % membership->settings.endpoint_count;
        }
        gateway_aim(gateway, endpoint_of(membership), membership->timeout_ms);
        if (gateway_pause(gateway, choose_pause_ms(membership)) == KVF_CANCELLED) {
            break;
        }
    }
    gateway_aim(gateway, endpoint_of(membership), MIN(membership->timeout_ms, LEAVE_TIMEOUT_MS));
    if (registry_leave(&membership->registry) != KVF_OK) {
        say(membership, KVF_LOG_INFO, "etcd did not take our lease back: it lapses within %u s",
            membership->settings.lease_seconds);
    }
    return NULL;
}

static void free_membership(struct membership *membership)
{
    gateway_close(membership->registry.gateway);
    roster_free(&membership->registry.roster);
    free(membership->news);
    free(membership);
}

static CURLcode curl_start_result;

static void start_curl(void)
{
    curl_start_result = curl_global_init(CURL_GLOBAL_DEFAULT);
}

static kvf_status start(struct membership *membership, const struct etcd_params *params)
{
    static pthread_once_t curl_once = PTHREAD_ONCE_INIT;
    pthread_once(&curl_once, start_curl);
    if (curl_start_result != CURLE_OK) {
        return FAIL(KVF_UNSUPPORTED, "cannot start libcurl: %s",
                    curl_easy_strerror(curl_start_result));
    }
    struct etcd_settings *settings = &membership->settings;
    TRY(settings_read(params, settings));
    uint32_t lease_ms = settings->lease_seconds * 1000;
    membership->log = params->log;
    membership->wakeup_fd = params->wakeup_fd;
    membership->renewal_ms = lease_ms / RENEWALS_PER_LEASE;
    membership->timeout_ms = MAX(membership->renewal_ms, SHORTEST_TIMEOUT_MS);
    membership->timeout_ms = MIN(membership->timeout_ms, LONGEST_TIMEOUT_MS);
    // Another node may have to wait out every endpoint before it comes to the one that is back.
    membership->grace_ms = lease_ms + (uint32_t)settings->endpoint_count * membership->timeout_ms;
    membership->registry.settings = settings;
    TRY(gateway_open(settings, &membership->registry.gateway));
    return thread_start(&membership->thread, "kvferry-etcd", run, membership);
}

static kvf_status join(const struct etcd_params *params, struct membership **joined)
{
    struct membership *membership = calloc(1, sizeof *membership);
    if (!membership) {
        return FAIL_NO_MEMORY();
    }
    kvf_status status = start(membership, params);
    if (status != KVF_OK) {
        free_membership(membership);
        return status;
    }
    *joined = membership;
    return KVF_OK;
}

static void leave(struct membership *membership)
{
    gateway_interrupt(membership->registry.gateway);
    pthread_join(membership->thread, NULL);
    free_membership(membership);
}

static char *take_members(struct membership *membership)
{
    return atomic_exchange(&membership->news, NULL);
}

static bool is_connected(struct membership *membership)
{
    return membership->is_connected;
}

MODULE_TABLE(struct etcd_ops) = {
    .header = {KVF_VERSION},
    .last_error = kvf_last_error,
    .join = join,
    .leave = leave,
    .take_members = take_members,
    .is_connected = is_connected,
};
