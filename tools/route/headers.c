#include "tools/route/headers.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <sys/queue.h>

#include <event2/http.h>

#define HOP_BY_HOP                                                                                 \
    "Connection, Keep-Alive, Proxy-Authenticate, Proxy-Authorization, Proxy-Connection, TE, "      \
    "Trailer, Transfer-Encoding, Upgrade"

bool header_is_well_formed(const char *name, const char *value)
{
    for (const char *letter = name; *letter; letter++) {
        if (!isalnum((unsigned char)*letter) && !strchr("!#$%&'*+-.^_`|~", *letter)) {
            return false;
        }
    }
    return *name && !strpbrk(value, "\r\n");
}

static bool is_in_list(const char *name, const char *list)
{
    static const char separators[] = ", \t";
    while (*list) {
        size_t length = strcspn(list, separators);
        if (length == strlen(name) && strncasecmp(list, name, length) == 0) {
            return true;
        }
        list += length;
        list += strspn(list, separators);
    }
    return false;
}

static bool is_hop_by_hop(const struct evkeyvalq *headers, const char *name)
{
    const struct evkeyval *header = NULL;
    TAILQ_FOREACH(header, headers, next) {
        if (strcasecmp(header->key, "Connection") == 0 && is_in_list(name, header->value)) {
            return true;
        }
    }
    return is_in_list(name, HOP_BY_HOP);
}

static bool pass(const struct evkeyvalq *headers, const char *left_out, header_taker *take,
                 void *context)
{
    const struct evkeyval *header = NULL;
    TAILQ_FOREACH(header, headers, next) {
        if (!is_in_list(header->key, left_out) && !is_hop_by_hop(headers, header->key) &&
            !take(context, header->key, header->value)) {
            return false;
        }
    }
    return true;
}

// The whole body is in hand by now, and goes to another host.
bool headers_pass_request(const struct evkeyvalq *headers, header_taker *take, void *context)
{
    return pass(headers, "Host, Content-Length, Expect", take, context);
}

// Beside a transfer coding, a length is not the body's.
bool headers_pass_answer(const struct evkeyvalq *headers, header_taker *take, void *context)
{
    bool is_coded = evhttp_find_header(headers, "Transfer-Encoding") != NULL;
    return pass(headers, is_coded ? "Content-Length" : "", take, context);
}
