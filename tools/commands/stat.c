#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "tools/commands.h"
#include "tools/commands/remote.h"

enum {
    SHOWN_TEXT_BYTES = 256,
    SHOWN_VALUE_BYTES = 48,
    SHORT_ID_DIGITS = 12
};

struct stat_options {
    const char *socket_path;
    bool json;
};

static const struct flag flags[] = {
    {"socket", OPTION_TEXT, offsetof(struct stat_options, socket_path), "PATH",
     "the store's socket"},
    {"json", OPTION_SWITCH, offsetof(struct stat_options, json), NULL, "print everything, as JSON"},
    {0},
};

struct shown {
    char text[SHOWN_TEXT_BYTES];
};

// Names come from clients, and must not steer the terminal.
static struct shown show(const char *text)
{
    struct shown shown;
    escape_controls(text, shown.text, sizeof shown.text);
    return shown;
}

static void print_tiers(const json_t *stat)
{
    static const char *const tiers[] = {"ram", "disk"};
    printf("\n%-5s %10s %10s %12s %10s %10s %10s\n", "tier", "used", "capacity", "hit tokens",
           "read", "written", "evictions");
    for (size_t i = 0; i < COUNT_OF(tiers); i++) {
        printf("%-5s %10s %10s %12" PRIu64 " %10s %10s %10" PRIu64 "\n", tiers[i],
               format_size(stat_number(stat, "used_bytes", tiers[i])).text,
               format_size(stat_number(stat, "capacity_bytes", tiers[i])).text,
               stat_number(stat, "hit_tokens", tiers[i]),
               format_size(stat_number(stat, "read_bytes", tiers[i])).text,
               format_size(stat_number(stat, "written_bytes", tiers[i])).text,
               stat_number(stat, "evictions", tiers[i]));
    }
    size_t index = 0;
    const json_t *drive = NULL;
    json_array_foreach(json_object_get(stat, "drives"), index, drive) {
        printf("drive %10s %10s  %s%s%s%s\n",
               format_size(stat_number(drive, "used_bytes", NULL)).text,
               format_size(stat_number(drive, "capacity_bytes", NULL)).text,
               show(stat_text(drive, "path")).text,
               json_is_true(json_object_get(drive, "up")) ? "" : ", FAILED",
               json_is_true(json_object_get(drive, "io_uring")) ? "" : ", no io_uring",
               json_is_true(json_object_get(drive, "direct_io")) ? "" : ", no O_DIRECT");
    }
}

static void print_cluster(const json_t *stat, const json_t *cluster)
{
    const json_t *etcd = json_object_get(cluster, "etcd_up");
    printf("\nnode %s%s: %" PRIu64 " hit tokens and %s from peers, %" PRIu64
           " chunks passed to spares\n",
           show(stat_text(cluster, "address")).text,
           !etcd                ? ""
           : json_is_true(etcd) ? ", in etcd"
                                : ", CUT OFF FROM ETCD",
           stat_number(stat, "hit_tokens", "peer"),
           format_size(stat_number(stat, "peer_read_bytes", NULL)).text,
           stat_number(stat, "peer_offered_chunks", NULL));
    printf("%-24s %10s %10s %10s  %s\n", "peer", "chunks", "ram", "disk", "link");
    size_t index = 0;
    const json_t *peer = NULL;
    json_array_foreach(json_object_get(cluster, "peers"), index, peer) {
        printf("%-24s ", show(stat_text(peer, "address")).text);
        if (!json_is_true(json_object_get(peer, "up"))) {
            printf("%32s  DOWN %s\n", "", show(stat_text(peer, "error")).text);
            continue;
        }
        printf("%10" PRIu64 " %10s %10s  %s%s\n", stat_number(peer, "chunks", NULL),
               format_size(stat_number(peer, "used_bytes", "ram")).text,
               format_size(stat_number(peer, "used_bytes", "disk")).text,
               show(stat_text(peer, "lane")).text,
               json_is_true(json_object_get(peer, "spare")) ? ", spare" : "");
    }
}

static void print_reasons(const char *title, json_t *counts)
{
    const char *reason = NULL;
    json_t *count = NULL;
    const char *separator = "";
    printf("%-15s ", title);
    json_object_foreach(counts, reason, count) {
        if (json_integer_value(count) > 0) {
            printf("%s%" JSON_INTEGER_FORMAT " %s", separator, json_integer_value(count), reason);
            separator = ", ";
        }
    }
    printf("%s\n", *separator ? "" : "none");
}

static void print_activity(const json_t *stat)
{
    uint64_t asked = stat_number(stat, "lookup_tokens", NULL);
    printf("\n%-15s %" PRIu64 ", which found %.1f%% of %" PRIu64 " tokens\n", "lookups",
           stat_number(stat, "lookups", NULL),
           100.0 * (double)stat_number(stat, "matched_tokens", NULL) / (double)MAX(asked, 1),
           asked);
    uint64_t written = stat_number(stat, "written_bytes", "ram");
    uint64_t saved = stat_number(stat, "compression_saved_bytes", NULL);
    printf("%-15s %.2f times, which saved %s\n", "compression",
           1 + (double)saved / (double)MAX(written, 1), format_size(saved).text);
    print_reasons("misses", json_object_get(stat, "misses"));
    print_reasons("dropped stores", json_object_get(stat, "dropped_stores"));
    printf("%-15s %" PRIu64 " checksum failures, %" PRIu64 " disk errors, %" PRIu64
           " chunks not written\n",
           "faults", stat_number(stat, "checksum_failures", NULL),
           stat_number(stat, "disk_errors", NULL), stat_number(stat, "unwritten_chunks", NULL));
    printf("%-15s %" PRIu64 " transfers, %" PRIu64 " pins, %" PRIu64 " leases, %" PRIu64
           " chunks to write\n",
           "in flight", stat_number(stat, "transfers", NULL), stat_number(stat, "pins", NULL),
           stat_number(stat, "leases", NULL), stat_number(stat, "queued_chunks", NULL));
}

static void print_value(const json_t *value)
{
    char *text = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_ENSURE_ASCII |
                                               JSON_REAL_PRECISION(12))
                       : NULL;
    printf("%.*s%s", SHOWN_VALUE_BYTES, text ? text : "(unset)",
           text && strlen(text) > SHOWN_VALUE_BYTES ? "..." : "");
    free(text);
}

static void print_differences(const char *path, json_t *old, json_t *new);

static void print_member_differences(const char *path, const char *key, json_t *old, json_t *new)
{
    char member[SHOWN_TEXT_BYTES];
    snprintf(member, sizeof member, "%s%s%s", path, *path ? "." : "", key);
    print_differences(member, old, new);
}

static void print_differences(const char *path, json_t *old, json_t *new)
{
    const char *key = NULL;
    json_t *value = NULL;
    size_t index = 0;
    if (json_is_object(old) && json_is_object(new)) {
        json_object_foreach(old, key, value) {
            print_member_differences(path, key, value, json_object_get(new, key));
        }
        json_object_foreach(new, key, value) {
            if (!json_object_get(old, key)) {
                print_member_differences(path, key, NULL, value);
            }
        }
    } else if (json_is_array(old) && json_array_size(old) == json_array_size(new)) {
        json_array_foreach(old, index, value) {
            char number[24];
            snprintf(number, sizeof number, "%zu", index);
            print_member_differences(path, number, value, json_array_get(new, index));
        }
    } else if (!json_equal(old, new)) {
        printf("      %s: ", show(path).text);
        print_value(old);
        printf(" -> ");
        print_value(new);
        printf("\n");
    }
}

static bool have_equal(const json_t *a, const json_t *b, const char *key)
{
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

// A digest is shown only where the things that it stands for do not explain the difference.
static void compare(const json_t *first, const json_t *second)
{
    json_t *old = json_deep_copy(first);
    json_t *new = json_deep_copy(second);
    bool layers_explained = !have_equal(old, new, "dtype") || !have_equal(old, new, "groups") ||
                            !have_equal(old, new, "chunk_tokens") ||
                            !have_equal(old, new, "opaque_layout");
    bool config_explained = json_object_get(old, "config") && json_object_get(new, "config");
    const char *hidden[] = {"name", layers_explained ? "layers_digest" : "",
                            config_explained ? "config_digest" : "config"};
    for (size_t i = 0; i < COUNT_OF(hidden); i++) {
        json_object_del(old, hidden[i]);
        json_object_del(new, hidden[i]);
    }
    print_differences("", old, new);
    json_decref(old);
    json_decref(new);
}

static void print_namespace(const json_t *spaces, size_t index)
{
    const json_t *space = json_array_get(spaces, index);
    const json_t *description = json_object_get(space, "description");
    const char *name = stat_text(description, "name");
    printf("%.*s %10" PRIu64 " %10s %10s  %-10s %s\n", SHORT_ID_DIGITS, stat_text(space, "id"),
           stat_number(space, "chunks", NULL),
           format_size(stat_number(space, "used_bytes", "ram")).text,
           format_size(stat_number(space, "used_bytes", "disk")).text,
           show(stat_text(description, "dtype")).text, show(name).text);
    for (size_t i = 0; i < index; i++) {
        const json_t *other = json_object_get(json_array_get(spaces, i), "description");
        if (have_equal(other, description, "fingerprint") ||
            (*name && have_equal(other, description, "name"))) {
            printf("    shares nothing with %.*s, since they differ in\n", SHORT_ID_DIGITS,
                   stat_text(json_array_get(spaces, i), "id"));
            compare(other, description);
            return;
        }
    }
}

static void print_stat(const json_t *stat)
{
    printf("kvferry %s, up %" PRIu64 " s, %" PRIu64 " other clients\n", stat_text(stat, "version"),
           stat_number(stat, "uptime_seconds", NULL), stat_number(stat, "clients", NULL) - 1);
    print_tiers(stat);
    if (json_object_get(stat, "cluster")) {
        print_cluster(stat, json_object_get(stat, "cluster"));
    }
    print_activity(stat);
    const json_t *spaces = json_object_get(stat, "namespaces");
    if (json_array_size(spaces) > 0) {
        printf("\n%-12s %10s %10s %10s  %-10s %s\n", "namespace", "chunks", "ram", "disk", "dtype",
               "model");
    }
    for (size_t i = 0; i < json_array_size(spaces); i++) {
        print_namespace(spaces, i);
    }
}

static kvf_status run_stat(const char *const *arguments)
{
    struct stat_options options = {0};
    kvf_client *client = NULL;
    json_t *stat = NULL;
    TRY(options_parse(flags, arguments, &options, NULL));
    TRY(remote_open(options.socket_path, &client));
    kvf_status status = remote_stat(client, &stat);
    kvf_client_close(client);
    TRY(status);
    if (options.json) {
        json_dumpf(stat, stdout, JSON_INDENT(2));
        printf("\n");
    } else {
        print_stat(stat);
    }
    json_decref(stat);
    return KVF_OK;
}

const struct command stat_command = {
    "stat",
    "--socket PATH [--json]",
    "Show what a running store holds and how it is doing",
    flags,
    NULL,
    run_stat,
};
