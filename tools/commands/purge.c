#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/digest.h"
#include "base/status.h"
#include "tools/commands.h"
#include "tools/commands/remote.h"

enum {
    SHORTEST_ID_DIGITS = 6
};

struct purge_options {
    const char *socket_path;
    const char *namespace_id;
    const char *model;
    const char *tenant;
    const char *salt;
    bool all;
    bool local;
};

struct outcome {
    uint64_t chunk_count;
    char *missed_nodes;
};

#define FIELD(name) offsetof(struct purge_options, name)

// The selectors have variables of their own, so that one set for another command deletes nothing.
static const struct flag flags[] = {
    {"socket", OPTION_TEXT, FIELD(socket_path), "PATH", "the store's socket"},
    {"purge/all", OPTION_SWITCH, FIELD(all), NULL, "everything"},
    {"purge/namespace", OPTION_TEXT, FIELD(namespace_id), "ID",
     "one namespace; the start of its id will do"},
    {"purge/model", OPTION_TEXT, FIELD(model), "NAME",
     "every namespace that `stat` shows with this name"},
    {"purge/tenant", OPTION_TEXT, FIELD(tenant), "NAME", "all of a tenant's chunks"},
    {"purge/salt", OPTION_TEXT, FIELD(salt), "SALT",
     "the chunks with this salt, and --tenant if they had one"},
    {"purge/local", OPTION_SWITCH, FIELD(local), NULL,
     "on this node only, not in the whole cluster"},
    {0},
};

static bool is_selected(const json_t *space, const struct purge_options *options)
{
    if (options->model) {
        return strcmp(stat_text(json_object_get(space, "description"), "name"), options->model) ==
               0;
    }
    return strncasecmp(stat_text(space, "id"), options->namespace_id,
                       strlen(options->namespace_id)) == 0;
}

static kvf_status purge_one(kvf_client *client, const struct purge_options *options,
                            const kvf_digest *id, struct outcome *total)
{
    uint64_t count = 0;
    char *missed = NULL;
    kvf_purge_params params = KVF_INIT(kvf_purge_params, .namespace_id = id, .all = options->all,
                                       .tenant = options->tenant, .salt = options->salt,
                                       .local = options->local, .missed_nodes = &missed);
    TRY(kvf_client_purge(client, &params, &count));
    total->chunk_count += count;
    if (missed) {
        free(total->missed_nodes);
        total->missed_nodes = missed;
    }
    return KVF_OK;
}

static kvf_status purge_selected(kvf_client *client, const json_t *spaces,
                                 const struct purge_options *options, struct outcome *total)
{
    size_t selected_count = 0;
    size_t index = 0;
    const json_t *space = NULL;
    json_array_foreach(spaces, index, space) {
        selected_count += is_selected(space, options);
    }
    const char *asked = options->model ? options->model : options->namespace_id;
    if (selected_count == 0) {
        return FAIL(KVF_MISS, "no namespace in the store matches '%s': see `kvferry stat`", asked);
    }
    if (selected_count > 1 && !options->model) {
        return FAIL(KVF_INVALID, "%zu namespaces begin with '%s': give more digits", selected_count,
                    asked);
    }
    json_array_foreach(spaces, index, space) {
        kvf_digest id;
        if (is_selected(space, options) && digest_from_hex(stat_text(space, "id"), &id)) {
            TRY(purge_one(client, options, &id, total));
        }
    }
    return KVF_OK;
}

static kvf_status purge(kvf_client *client, const struct purge_options *options,
                        struct outcome *total)
{
    if (!options->namespace_id && !options->model) {
        return purge_one(client, options, NULL, total);
    }
    kvf_digest id;
    if (options->namespace_id && digest_from_hex(options->namespace_id, &id)) {
        return purge_one(client, options, &id, total);
    }
    json_t *stat = NULL;
    TRY(remote_stat(client, &stat));
    kvf_status status = purge_selected(client, json_object_get(stat, "namespaces"), options, total);
    json_decref(stat);
    return status;
}

static kvf_status run_purge(const char *const *arguments)
{
    struct purge_options options = {0};
    TRY(options_parse(flags, arguments, &options, NULL));
    if (options.all + !!options.namespace_id + !!options.model + (options.tenant || options.salt) !=
        1) {
        return FAIL(KVF_INVALID, "say what to purge, with just one of --all, --namespace, --model, "
                                 "or --tenant and --salt");
    }
    if (options.namespace_id && strlen(options.namespace_id) < SHORTEST_ID_DIGITS) {
        return FAIL(KVF_INVALID, "--namespace needs at least %d digits of the id",
                    SHORTEST_ID_DIGITS);
    }
    kvf_client *client = NULL;
    struct outcome total = {0};
    TRY(remote_open(options.socket_path, &client));
    kvf_status status = purge(client, &options, &total);
    kvf_client_close(client);
    if (status == KVF_OK) {
        printf("purged %" PRIu64 " chunks\n", total.chunk_count);
    }
    if (status == KVF_OK && total.missed_nodes) {
        status = FAIL(KVF_UNAVAILABLE,
                      "missed %s: each is purged when a node that has the purge next reaches it",
                      total.missed_nodes);
    }
    free(total.missed_nodes);
    return status;
}

const struct command purge_command = {
    "purge",
    "--socket PATH (--all | --namespace ID | --model NAME | --tenant NAME | --salt SALT)",
    "Remove chunks from a running store and its cluster, for good",
    flags,
    NULL,
    run_purge,
};
