// Decides which files a model needs, and whether the cache will do.
#include "engine/checkpoint/hub.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/status.h"
#include "engine/checkpoint/download.h"
#include "engine/checkpoint/safetensors.h"

#define CONFIG "config.json"

// How long the hub may take to answer when there is a snapshot to fall back on.
enum {
    HURRY_IF_COMPLETE_MS = 400,
    HURRY_IF_IN_DOUBT_MS = 3000,
};

// A snapshot is complete once each of these is in it or is known not to exist.
static const char *const usual_files[] = {
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
};

// These are fetched if the hub lists them.
static const char *const rare_patterns[] = {"chat_template.json",
                                            "additional_chat_templates/*.jinja"};

struct search {
    const char *model;
    const char *revision;
    hub_check check;
    struct hub_settings settings;
    struct hub_cache cache;
    struct hub_http http;
};

// What the cache held for the revision when we started.
struct cached {
    struct hub_commit commit;
    const char *missing;  // something without which it cannot be served, or NULL
    const char *in_doubt; // a file that it lacks and that the model may have, or NULL
};

static bool has_weights(const struct search *search, const struct hub_commit *commit)
{
    if (hub_cache_has(&search->cache, commit, WHOLE_WEIGHTS)) {
        return true;
    }
    json_t *shards = json_object();
    bool has_all =
        safetensors_list_shards(hub_cache_snapshot(&search->cache, commit).text, shards) == KVF_OK;
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach(shards, name, unused) {
        has_all = has_all && hub_is_safe_name(name) && hub_cache_has(&search->cache, commit, name);
    }
    json_decref(shards);
    return has_all;
}

static struct cached look_in_cache(const struct search *search)
{
    const struct hub_cache *cache = &search->cache;
    struct cached cached = {0};
    if (!hub_commit_parse(search->revision, &cached.commit) &&
        !hub_cache_read_ref(cache, search->revision, &cached.commit)) {
        cached.missing = "snapshot";
    } else if (!hub_cache_has(cache, &cached.commit, CONFIG)) {
        cached.missing = CONFIG;
    } else if (!has_weights(search, &cached.commit)) {
        cached.missing = "complete safetensors weights";
    }
    for (size_t i = 0; i < COUNT_OF(usual_files) && !cached.missing && !cached.in_doubt; i++) {
        if (!hub_cache_has(cache, &cached.commit, usual_files[i]) &&
            !hub_cache_knows_absent(cache, &cached.commit, usual_files[i])) {
            cached.in_doubt = usual_files[i];
        }
    }
    return cached;
}

static bool is_listed(const struct hub_listing *listing, const char *name)
{
    return json_object_get(listing->names, name) != NULL;
}

static kvf_status check_listing(const struct search *search, const struct hub_listing *listing)
{
    if (!is_listed(listing, WHOLE_WEIGHTS) && !is_listed(listing, WEIGHT_INDEX)) {
        return FAIL(KVF_UNSUPPORTED,
                    "%s has no %s or %s, and other formats (.bin, GGUF, adapters) are not read: "
                    "name a copy in safetensors, or make one with transformers' save_pretrained",
                    search->model, WHOLE_WEIGHTS, WEIGHT_INDEX);
    }
    if (!is_listed(listing, CONFIG)) {
        return FAIL(KVF_UNSUPPORTED, "%s has no %s: name a model in the format of transformers",
                    search->model, CONFIG);
    }
    return KVF_OK;
}

static bool is_small_file(const struct hub_listing *listing, const char *name)
{
    bool is_wanted = strcmp(name, WEIGHT_INDEX) == 0 && !is_listed(listing, WHOLE_WEIGHTS);
    for (size_t i = 0; i < COUNT_OF(usual_files); i++) {
        is_wanted |= strcmp(name, usual_files[i]) == 0;
    }
    for (size_t i = 0; i < COUNT_OF(rare_patterns); i++) {
        is_wanted |= fnmatch(rare_patterns[i], name, FNM_PATHNAME) == 0;
    }
    return is_wanted && hub_is_safe_name(name);
}

static kvf_status fetch_small_files(struct search *search, const struct hub_listing *listing,
                                    json_t *names)
{
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(listing->names, name, value) {
        if (is_small_file(listing, name) && json_object_set(names, name, value) != 0) {
            return FAIL_NO_MEMORY();
        }
    }
    TRY(download_files(&search->http, &search->cache, &listing->commit, names,
                       "configuration and tokenizer"));
    for (size_t i = 0; i < COUNT_OF(usual_files); i++) {
        if (!is_listed(listing, usual_files[i])) {
            hub_cache_note_absent(&search->cache, &listing->commit, usual_files[i]);
        }
    }
    return KVF_OK;
}

static kvf_status fetch_weights(struct search *search, const struct hub_listing *listing,
                                json_t *names)
{
    if (has_weights(search, &listing->commit)) {
        return KVF_OK;
    }
    struct path folder = hub_cache_snapshot(&search->cache, &listing->commit);
    if (search->check) {
        TRY(search->check(folder.text));
    }
    if (!is_listed(listing, WHOLE_WEIGHTS)) {
        TRY(safetensors_list_shards(folder.text, names));
    } else if (json_object_set_new(names, WHOLE_WEIGHTS, json_true()) != 0) {
        return FAIL_NO_MEMORY();
    }
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach(names, name, unused) {
        if (!hub_is_safe_name(name)) {
            return FAIL(KVF_CORRUPT,
                        "the index of %s has a name that is too long or has a control character",
                        search->model);
        }
        if (!is_listed(listing, name)) {
            return FAIL(KVF_CORRUPT, "%s lacks %s, which its index names", search->model, name);
        }
    }
    return download_files(&search->http, &search->cache, &listing->commit, names, "weights");
}

static kvf_status fetch_snapshot(struct search *search, const struct hub_listing *listing)
{
    TRY(check_listing(search, listing));
    json_t *names = json_object();
    kvf_status status = fetch_small_files(search, listing, names);
    json_object_clear(names);
    status = status == KVF_OK ? fetch_weights(search, listing, names) : status;
    json_decref(names);
    // Only now, so that an update that fails leaves the branch at a snapshot that works.
    if (status == KVF_OK && strcmp(search->revision, listing->commit.text) != 0) {
        hub_cache_write_ref(&search->cache, search->revision, &listing->commit);
    }
    return status;
}

// Leaves `commit` alone if it fails.
static kvf_status update_from_hub(struct search *search, uint64_t hurry_ms,
                                  struct hub_commit *commit)
{
    struct hub_listing listing = {0};
    kvf_status status = hub_http_open(&search->http, &search->settings, search->model);
    if (status == KVF_OK) {
        status = hub_list(&search->http, search->revision, hurry_ms, &listing);
    }
    if (status == KVF_OK) {
        status = fetch_snapshot(search, &listing);
    }
    if (status == KVF_OK) {
        *commit = listing.commit;
    }
    json_decref(listing.names);
    hub_http_close(&search->http);
    return status;
}

static kvf_status find_without_cache(struct search *search, struct cached *cached)
{
    if (search->settings.is_offline) {
        return FAIL(KVF_MISS,
                    "%s is not a folder, and the cache in %s has no %s for its revision %s: "
                    "unset HF_HUB_OFFLINE to download it",
                    search->model, search->settings.cache.text, cached->missing, search->revision);
    }
    kvf_status status = update_from_hub(search, 0, &cached->commit);
    if (status == KVF_UNAVAILABLE) {
        return FAIL(status,
                    "cannot download %s: %s; check the network, HF_ENDPOINT and HTTPS_PROXY, or "
                    "name a folder",
                    search->model, kvf_last_error());
    }
    return status;
}

static void refresh_cached(struct search *search, struct cached *cached)
{
    bool can_change = strcmp(search->revision, cached->commit.text) != 0;
    if (search->settings.is_offline || !(can_change || cached->in_doubt)) {
        return;
    }
    uint64_t hurry_ms = cached->in_doubt ? HURRY_IF_IN_DOUBT_MS : HURRY_IF_COMPLETE_MS;
    kvf_status status = update_from_hub(search, hurry_ms, &cached->commit);
    if (status != KVF_OK && cached->in_doubt) {
        LOG_WARNING("using the cached %s, which has no %s: %s", search->model, cached->in_doubt,
                    kvf_last_error());
    } else if (status != KVF_OK) {
        log_line(status == KVF_UNAVAILABLE ? KVF_LOG_INFO : KVF_LOG_WARNING,
                 "using the cached %s: %s", search->model, kvf_last_error());
    }
}

static kvf_status resolve_id(struct search *search, struct path *folder)
{
    if (!hub_is_safe_name(search->revision)) {
        return FAIL(KVF_INVALID, "'%s' cannot be a branch, tag or commit", search->revision);
    }
    TRY(hub_settings_read(&search->settings));
    search->cache = hub_cache_of(search->settings.cache.text, search->model);
    struct cached cached = look_in_cache(search);
    if (cached.missing) {
        TRY(find_without_cache(search, &cached));
    } else {
        refresh_cached(search, &cached);
    }
    *folder = hub_cache_snapshot(&search->cache, &cached.commit);
    return KVF_OK;
}

kvf_status hub_resolve(const char *model, const char *revision, hub_check check,
                       struct path *folder)
{
    struct stat status;
    if (stat(model, &status) == 0) {
        *folder = path_format("%s", model);
        return S_ISDIR(status.st_mode)
                   ? KVF_OK
                   : FAIL(KVF_INVALID, "%s is a file: name the folder that has %s and the weights",
                          model, CONFIG);
    }
    int error = errno;
    if (!hub_is_model_id(model)) {
        return FAIL(KVF_INVALID, "'%s' is neither a folder (%s) nor a hub id, such as OWNER/NAME",
                    model, error_text(error));
    }
    struct search search = {
        .model = model, .revision = revision ? revision : "main", .check = check};
    return resolve_id(&search, folder);
}
