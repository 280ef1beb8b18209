#include "transport/cards.h"

#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "base/status.h"

#define RDMA_DIRECTORY "/sys/class/infiniband"

const char *card_kind_name(enum card_kind kind)
{
    return kind == CARD_TCP ? "tcp" : kind == CARD_RDMA ? "rdma" : "shm";
}

static kvf_status parse_card(const char *name, int length, struct card *card)
{
    if (length == 0 || length >= CARD_NAME_BYTES - (int)strlen(":1")) {
        return FAIL(KVF_INVALID, "'%.*s' is not the name of a device", length, name);
    }
    snprintf(card->name, sizeof card->name, "%.*s", length, name);
    int device_length = (int)strcspn(card->name, ":");
    if (strcmp(card->name, "shm") == 0) {
        card->kind = CARD_SHARED_MEMORY;
    } else if (if_nametoindex(card->name) != 0) {
        card->kind = CARD_TCP;
    } else if (access(path_format(RDMA_DIRECTORY "/%.*s/ports", device_length, name).text, F_OK) ==
               0) {
        card->kind = CARD_RDMA;
        if (device_length == length) {
            memcpy(card->name + length, ":1", sizeof ":1");
        }
    } else {
        return FAIL(KVF_INVALID,
                    "there is no device '%s': name RDMA cards (see " RDMA_DIRECTORY
                    "), network interfaces, or shm",
                    card->name);
    }
    return KVF_OK;
}

kvf_status cards_parse(const char *names, struct cards *cards)
{
    cards->count = 0;
    for (const char *name = names;; name++) {
        if (cards->count == MAX_CARDS) {
            return FAIL(KVF_INVALID, "at most %d devices can be used", MAX_CARDS);
        }
        struct card *card = &cards->items[cards->count++];
        size_t length = strcspn(name, ",");
        TRY(parse_card(name, (int)length, card));
        if (card->kind != cards->items[0].kind) {
            return FAIL(
                KVF_INVALID,
                "the devices '%s' must be all RDMA cards, all network interfaces, or all shm",
                names);
        }
        name += length;
        if (*name == '\0') {
            return KVF_OK;
        }
    }
}

void cards_find_rdma(struct cards *cards)
{
    cards->count = 0;
    glob_t found = {0};
    glob(RDMA_DIRECTORY "/*/ports/*/state", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && cards->count < MAX_CARDS; i++) {
        char state[32];
        if (!read_text_file(found.gl_pathv[i], state, sizeof state) || !strstr(state, "ACTIVE")) {
            continue;
        }
        const char *device = found.gl_pathv[i] + strlen(RDMA_DIRECTORY "/");
        int device_length = (int)strcspn(device, "/");
        const char *port = device + device_length + strlen("/ports/");
        struct card *card = &cards->items[cards->count++];
        card->kind = CARD_RDMA;
        snprintf(card->name, sizeof card->name, "%.*s:%.*s", device_length, device,
                 (int)strcspn(port, "/"), port);
    }
    globfree(&found);
}

// A line of the table begins with its interface and its destination.
static bool has_default_route(const char *routes, const char *interface)
{
    return strstr(routes, path_format("\n%s\t00000000\t", interface).text) != NULL;
}

// The higher, the likelier that peers can reach it.
static int rate(const struct ifaddrs *interface, const char *host, const char *routes)
{
    const struct sockaddr *own = interface->ifa_addr;
    if (!own || (own->sa_family != AF_INET && own->sa_family != AF_INET6) ||
        !(interface->ifa_flags & IFF_UP)) {
        return 0;
    }
    union socket_address address = {0};
    memcpy(&address, own, own->sa_family == AF_INET ? sizeof address.v4 : sizeof address.v6);
    if (strcmp(address_host(&address).text, host) == 0) {
        return 3;
    }
    if (interface->ifa_flags & IFF_LOOPBACK) {
        return 0;
    }
    return has_default_route(routes, interface->ifa_name) ? 2 : 1;
}

struct card cards_find_tcp(const union socket_address *address)
{
    struct card card = {CARD_TCP, "lo"};
    struct ifaddrs *interfaces = NULL;
    if (getifaddrs(&interfaces) != 0) {
        return card;
    }
    char routes[4096] = "";
    read_text_file("/proc/net/route", routes, sizeof routes);
    struct address_text host = address_host(address);
    int best = 0;
    for (const struct ifaddrs *at = interfaces; at; at = at->ifa_next) {
        int rating = rate(at, host.text, routes);
        if (rating > best) {
            best = rating;
            snprintf(card.name, sizeof card.name, "%s", at->ifa_name);
        }
    }
    freeifaddrs(interfaces);
    return card;
}
