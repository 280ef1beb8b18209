// Membership against a real etcd.
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/buffer.h"
#include "kvstore/peers/etcd.h"
#include "tests/support/etcd_server.h"

// No test outlasts such a lease, or sees it renewed: what a node learns, it learns from its watch.
enum {
    LONG_LEASE_SECONDS = 3600
};

struct node {
    struct membership *membership;
    int wakeup_fd;
    struct path members;
    size_t news_count;
};

static const struct etcd_ops *etcd;
static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer warnings;

static void keep_warning(kvf_log_level level, const char *line)
{
    pthread_mutex_lock(&log_lock);
    if (level >= KVF_LOG_WARNING) {
        buffer_printf(&warnings, "%s\n", line);
    }
    pthread_mutex_unlock(&log_lock);
}

static size_t count_warnings(const char *words)
{
    size_t count = 0;
    pthread_mutex_lock(&log_lock);
    for (const char *at = warnings.data; at && (at = strstr(at, words)); at++) {
        count++;
    }
    pthread_mutex_unlock(&log_lock);
    return count;
}

static void forget_warnings(void *unused)
{
    buffer_free(&warnings);
}

static int set_up(void **state)
{
    set_up_world(state);
    defer(forget_warnings, NULL);
    return 0;
}

static struct etcd_params with_defaults(struct etcd_params params)
{
    params.prefix = params.prefix ? params.prefix : "/test/";
    params.own_address = params.own_address ? params.own_address : "a:1";
    params.lease_seconds = params.lease_seconds ? params.lease_seconds : LONG_LEASE_SECONDS;
    params.log = keep_warning;
    return params;
}

static void leave(struct node *node)
{
    if (node->membership) {
        etcd->leave(node->membership);
    }
    node->membership = NULL;
}

static void free_node(void *object)
{
    struct node *node = object;
    leave(node);
    close(node->wakeup_fd);
    free(node);
}

static struct node *join(struct etcd_params params)
{
    struct node *node = calloc(1, sizeof *node);
    ASSERT(node != NULL);
    node->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    defer(free_node, node);
    params = with_defaults(params);
    params.wakeup_fd = node->wakeup_fd;
    assert_ok(etcd->join(&params, &node->membership));
    return node;
}

#define JOIN(...) join((struct etcd_params){__VA_ARGS__})

// Like the store, it asks only when it has been woken.
static const char *members_of(struct node *node)
{
    eventfd_t count = 0;
    char *news =
        eventfd_read(node->wakeup_fd, &count) == 0 ? etcd->take_members(node->membership) : NULL;
    if (news) {
        node->members = path_format("%s", news);
        node->news_count++;
    }
    free(news);
    return node->members.text;
}

#define AWAIT_MEMBERS(node, expected) EVENTUALLY(strcmp(members_of(node), (expected)) == 0)

static void assert_refused(struct etcd_params params, const char *words)
{
    struct membership *membership = NULL;
    params = with_defaults(params);
    assert_status(etcd->join(&params, &membership), KVF_INVALID);
    check_text(etcd->last_error(), words, __FILE__, __LINE__);
}

#define ASSERT_REFUSED(words, ...) assert_refused((struct etcd_params){__VA_ARGS__}, (words))

static void wrong_parameters_are_refused(void **state)
{
    struct path url = reserve_url("http");
    struct path secure = reserve_url("https");
    struct path absent = certificate_file("absent");
    ASSERT_REFUSED("'' is not like http://", .urls = "");
    ASSERT_REFUSED("'' is not like http://", .urls = path_format("%s,", url.text).text);
    ASSERT_REFUSED("is not like http://", .urls = url.text + strlen("http://"));
    ASSERT_REFUSED("is not like http://", .urls = "http://127.0.0.1:port");
    ASSERT_REFUSED("is not like http://", .urls = path_format("%s/?a", url.text).text);
    ASSERT_REFUSED("at most 511", .urls = path_format("%s/%0600d", url.text, 0).text);
    ASSERT_REFUSED("password", .urls = "http://me:secret@127.0.0.1:port");
    assert_null(strstr(etcd->last_error(), "secret"));
    ASSERT_REFUSED("prefix", .urls = url.text, .prefix = "");
    ASSERT_REFUSED("prefix", .urls = url.text, .prefix = path_format("%0600d", 0).text);
    ASSERT_REFUSED("not an address", .urls = url.text, .own_address = "a:1,b:1");
    ASSERT_REFUSED("a lease must", .urls = url.text, .lease_seconds = UINT32_MAX);
    ASSERT_REFUSED("https://", .urls = url.text, .ca_file = absent.text);
    ASSERT_REFUSED("No such file", .urls = secure.text, .ca_file = absent.text);
    ASSERT_REFUSED("no certificate", .urls = secure.text, .ca_file = "/dev/null");
    ASSERT_REFUSED("or neither", .urls = secure.text, .cert_file = absent.text);
}

static void members_come_and_go(void **state)
{
    struct path dead = reserve_url("http");
    struct path url = reserve_url("http");
    struct path not_etcd = path_format("%s/elsewhere", url.text);
    struct path all = path_format("%s,%s,%s/", dead.text, not_etcd.text, url.text);
    start_etcd(url.text, "data");
    struct node *a = JOIN(.urls = url.text);
    AWAIT_MEMBERS(a, "a:1");
    struct node *b = JOIN(.urls = all.text, .own_address = "[::1]:22", .prefix = "/test");
    struct node *nested = JOIN(.urls = url.text, .own_address = "c:333", .prefix = "/test/inner");
    AWAIT_MEMBERS(a, "[::1]:22,a:1");
    AWAIT_MEMBERS(b, "[::1]:22,a:1");
    AWAIT_MEMBERS(nested, "c:333");
    EVENTUALLY(etcd->is_connected(b->membership))
        ;
    assert_int_equal(count_warnings("that etcd runs there"), 1);
    assert_int_equal(count_warnings("is not etcd's (HTTP 404"), 1);

    etcd_put("/test/members/");
    etcd_put("/test/members/x:1,y:1");
    etcd_put("/test/members/x\n:1");
    etcd_put(path_format("/test/members/%02000d", 0).text);
    leave(b);
    AWAIT_MEMBERS(a, "a:1");
    size_t stray_count = count_warnings("that is no address");
    assert_in_range(stray_count, 1, 2); // once for each node that saw them

    // A node that restarts takes its key over from the lease of its former self.
    int64_t former = etcd_lease_of("/test/inner/members/c:333");
    JOIN(.urls = url.text, .own_address = "c:333", .prefix = "/test/inner");
    EVENTUALLY(etcd_lease_of("/test/inner/members/c:333") != former)
        ;
    leave(nested);
    assert_int_not_equal(etcd_lease_of("/test/inner/members/c:333"), 0);
}

// "slow:1" stands for a member that has yet to register again.
static void members_outlast_whatever_etcd_forgets(void **state)
{
    struct path first = reserve_url("http");
    struct path second = reserve_url("http");
    struct node *a = JOIN(.urls = path_format("%s,%s", first.text, second.text).text);
    EVENTUALLY(count_warnings("cannot use etcd") == 2)
        ;
    assert_false(etcd->is_connected(a->membership));
    start_etcd(first.text, "data");
    etcd_put("/test/members/slow:1");
    AWAIT_MEMBERS(a, "a:1,slow:1");
    assert_int_equal(count_warnings(second.text), 1);
    size_t news_count = a->news_count;
    int64_t lease = etcd_lease_of("/test/members/a:1");

    kill_etcd();
    EVENTUALLY(!etcd->is_connected(a->membership))
        ;
    start_etcd(second.text, "data");
    EVENTUALLY(etcd->is_connected(a->membership))
        ;
    assert_int_equal(etcd_lease_of("/test/members/a:1"), lease);

    etcd_revoke(lease);
    EVENTUALLY(etcd_lease_of("/test/members/a:1") != 0)
        ;
    etcd_delete_prefix("/test/");
    EVENTUALLY(etcd_lease_of("/test/members/a:1") != 0)
        ;

    kill_etcd();
    EVENTUALLY(!etcd->is_connected(a->membership))
        ;
    start_etcd(second.text, "empty");
    EVENTUALLY(etcd->is_connected(a->membership))
        ;
    assert_int_not_equal(etcd_lease_of("/test/members/a:1"), 0);
    assert_string_equal(members_of(a), "a:1,slow:1");
    assert_int_equal(a->news_count, news_count);

    etcd_put("/test/members/new:1");
    AWAIT_MEMBERS(a, "a:1,new:1,slow:1");
}

struct sighting {
    int64_t lease;
    uint64_t since_ns;
};

// Whether a:1 has had one lease of a second for longer than that would live by itself.
static bool lease_is_renewed(struct sighting *sighting)
{
    const uint64_t unrenewed_life_ns = 1600 * NS_PER_MS; // etcd sweeps twice a second
    uint64_t asked_ns = clock_now_ns();
    int64_t lease = etcd_lease_of("/test/members/a:1");
    if (lease == 0 || lease != sighting->lease) {
        *sighting = (struct sighting){lease, clock_now_ns()};
    }
    poll(NULL, 0, 20);
    return asked_ns > sighting->since_ns + unrenewed_life_ns;
}

static void a_frozen_etcd_costs_no_member_its_grace(void **state)
{
    struct path url = reserve_url("http");
    start_etcd(url.text, "data");
    etcd_put("/test/members/gone:1");
    struct node *a = JOIN(.urls = url.text, .lease_seconds = 1);
    AWAIT_MEMBERS(a, "a:1,gone:1");
    freeze_etcd();
    EVENTUALLY(!etcd->is_connected(a->membership))
        ;
    assert_string_equal(members_of(a), "a:1,gone:1");
    assert_int_not_equal(count_warnings("timed out"), 0);

    uint64_t earliest_drop_ns = deadline_after_ms(1000);
    thaw_etcd();
    etcd_delete_prefix("/test/members/gone:1");
    struct sighting sighting = {0};
    for (uint64_t until_ns = deadline_after_ms(PATIENCE_MS); !lease_is_renewed(&sighting);) {
        assert_true(strstr(members_of(a), "gone:1") || clock_now_ns() > earliest_drop_ns);
        assert_true(clock_now_ns() < until_ns);
    }
    AWAIT_MEMBERS(a, "a:1");
}

static void tls_checks_both_sides(void **state)
{
    make_certificate("authority", NULL);
    make_certificate("server", "authority");
    make_certificate("client", "authority");
    make_certificate("stranger", NULL);
    struct path url = reserve_url("https");
    struct path authority = certificate_file("authority");
    struct path certificate = certificate_file("client");
    struct path key = key_file("client");
    ASSERT_REFUSED("is not the key of", .urls = url.text, .cert_file = authority.text,
                   .key_file = key.text);
    ASSERT_REFUSED("private key", .urls = url.text, .cert_file = certificate.text,
                   .key_file = certificate.text);
    start_etcd(url.text, "data");

    struct node *wary =
        JOIN(.urls = url.text, .ca_file = certificate_file("stranger").text,
             .cert_file = certificate.text, .key_file = key.text, .own_address = "wary:1");
    struct node *bare = JOIN(.urls = url.text, .ca_file = authority.text, .own_address = "bare:1");
    struct node *a = JOIN(.urls = url.text, .ca_file = authority.text,
                          .cert_file = certificate.text, .key_file = key.text);
    EVENTUALLY(count_warnings("--etcd-ca") == 1 && count_warnings("--etcd-cert") == 1)
        ;
    AWAIT_MEMBERS(a, "a:1");
    assert_false(etcd->is_connected(wary->membership) || etcd->is_connected(bare->membership));

    // A renewed file is taken up without a restart.
    assert_int_equal(rename(authority.text, certificate_file("stranger").text), 0);
    AWAIT_MEMBERS(wary, "a:1,wary:1");
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    assert_ok(module_load("etcd", (const void **)&etcd));
    // No request reaches etcd if it goes by this proxy, which libcurl cannot even parse.
    setenv("all_proxy", "none://", 1);
    const char *const others[] = {"http_proxy", "https_proxy", "HTTPS_PROXY", "no_proxy",
                                  "NO_PROXY"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        unsetenv(others[i]);
    }
    const struct CMUnitTest tests[] = {
        TEST_AFTER(set_up, wrong_parameters_are_refused),
        TEST_AFTER(set_up, members_come_and_go),
        TEST_AFTER(set_up, members_outlast_whatever_etcd_forgets),
        TEST_AFTER(set_up, a_frozen_etcd_costs_no_member_its_grace),
        TEST_AFTER(set_up, tls_checks_both_sides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
