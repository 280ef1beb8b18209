#include "tests/support/etcd_server.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <curl/curl.h>
#include <jansson.h>
#include <openssl/evp.h>

#include "base/buffer.h"

enum {
    HTTP_OK = 200,
    LOG_BYTES = 1 << 16
};

static pid_t server;
static struct path server_url;

static struct path file_named(const char *name, const char *ending)
{
    return path_format("%s/%s%s", world.directory.text, name, ending);
}

struct path certificate_file(const char *name)
{
    return file_named(name, ".pem");
}

struct path key_file(const char *name)
{
    return file_named(name, ".key");
}

static void release_port(void *fd)
{
    close(*(int *)fd);
    free(fd);
}

// etcd can listen beside a socket that is only bound, and nobody else is given its port.
struct path reserve_url(const char *scheme)
{
    int *fd = malloc(sizeof *fd);
    ASSERT(fd != NULL);
    *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    defer(release_port, fd);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    assert_int_equal(setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(*fd, (struct sockaddr *)&address, size), 0);
    assert_int_equal(getsockname(*fd, (struct sockaddr *)&address, &size), 0);
    return path_format("%s://127.0.0.1:%d", scheme, ntohs(address.sin_port));
}

static void become_shell(void *line)
{
    execl("/bin/sh", "sh", "-c", line, NULL);
    _exit(EXIT_FAILURE);
}

// With an empty environment, since etcd takes settings and proxies from there.
static pid_t start_program(const char *command)
{
    struct path log = file_named("programs", ".log");
    struct path line = path_format("cd '%s' && exec env -i PATH=\"$PATH\" %s >'%s' 2>&1",
                                   world.directory.text, command, log.text);
    return fork_child(become_shell, line.text);
}

static const char *program_log(void)
{
    static char text[LOG_BYTES];
    return read_text_file(file_named("programs", ".log").text, text, sizeof text) ? text : "";
}

void make_certificate(const char *name, const char *authority)
{
    struct path signing = {"-addext basicConstraints=critical,CA:TRUE"};
    if (authority) {
        signing = path_format("-CA %s.pem -CAkey %s.key -addext subjectAltName=IP:127.0.0.1",
                              authority, authority);
    }
    struct path command =
        path_format("openssl req -x509 -config /dev/null -newkey ec -pkeyopt group:P-256 -noenc "
                    "-days 1 -subj /CN=%s -out %s.pem -keyout %s.key %s",
                    name, name, name, signing.text);
    int status = -1;
    waitpid(start_program(command.text), &status, 0);
    if (status != 0) {
        fail_msg("openssl failed:\n%s", program_log());
    }
}

static size_t on_body(char *bytes, size_t one, size_t size, void *body)
{
    buffer_append(body, bytes, size);
    return one * size;
}

// NULL if it fails.
static json_t *post(const char *method, const char *request)
{
    struct buffer body = {0};
    long code = 0;
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, path_format("%s/v3/%s", server_url.text, method).text);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)PATIENCE_MS);
    curl_easy_setopt(curl, CURLOPT_CAINFO, certificate_file("authority").text);
    curl_easy_setopt(curl, CURLOPT_SSLCERT, certificate_file("server").text);
    curl_easy_setopt(curl, CURLOPT_SSLKEY, key_file("server").text);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
    curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    curl_easy_cleanup(curl);
    json_t *reply = code == HTTP_OK ? json_loadb(body.data, body.size, 0, NULL) : NULL;
    buffer_free(&body);
    return reply;
}

static bool succeeds(const char *method, const char *request)
{
    if (waitpid(server, NULL, WNOHANG) != 0) {
        server = 0;
        fail_msg("etcd does not run (`./run test` installs it):\n%s", program_log());
    }
    json_t *reply = post(method, request);
    bool is_answered = reply != NULL;
    json_decref(reply);
    return is_answered;
}

static void insist(const char *method, const char *request)
{
    EVENTUALLY(succeeds(method, request))
        ;
}

void kill_etcd(void)
{
    if (server > 0) {
        kill(server, SIGKILL);
        waitpid(server, NULL, 0);
    }
    server = 0;
}

static void end_with_test(void *unused)
{
    kill_etcd();
}

// Quick elections make it start soon, and grant leases as short as a second.
void start_etcd(const char *url, const char *data)
{
    const char *tls = "--cert-file server.pem --key-file server.key --client-cert-auth "
                      "--trusted-ca-file authority.pem";
    struct path command = path_format(
        "etcd --data-dir %s --listen-client-urls %s --advertise-client-urls %s --logger zap "
        "--listen-peer-urls http://127.0.0.1:0 --heartbeat-interval 4 --election-timeout 20 %s",
        data, url, url, strstr(url, "https:") ? tls : "");
    server_url = path_format("%s", url);
    server = start_program(command.text);
    defer(end_with_test, NULL);
    insist("kv/range", "{\"key\": \"AA==\"}");
}

void freeze_etcd(void)
{
    assert_int_equal(kill(server, SIGSTOP), 0);
    assert_int_equal(waitpid(server, NULL, WUNTRACED), server);
}

void thaw_etcd(void)
{
    assert_int_equal(kill(server, SIGCONT), 0);
}

static struct path encode(const char *key)
{
    struct path encoded;
    EVP_EncodeBlock((unsigned char *)encoded.text, (const unsigned char *)key, (int)strlen(key));
    return encoded;
}

void etcd_put(const char *key)
{
    insist("kv/put", path_format("{\"key\": \"%s\"}", encode(key).text).text);
}

void etcd_delete_prefix(const char *prefix)
{
    struct path end = encode(path_format("%s\xff", prefix).text);
    struct path request =
        path_format("{\"key\": \"%s\", \"range_end\": \"%s\"}", encode(prefix).text, end.text);
    insist("kv/deleterange", request.text);
}

int64_t etcd_lease_of(const char *key)
{
    json_t *reply = post("kv/range", path_format("{\"key\": \"%s\"}", encode(key).text).text);
    const json_t *pair = json_array_get(json_object_get(reply, "kvs"), 0);
    const char *text = json_string_value(json_object_get(pair, "lease"));
    int64_t lease = text ? strtoll(text, NULL, 10) : 0;
    json_decref(reply);
    return lease;
}

void etcd_revoke(int64_t lease)
{
    insist("lease/revoke", path_format("{\"ID\": \"%" PRId64 "\"}", lease).text);
}
