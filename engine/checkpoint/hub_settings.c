#include "engine/checkpoint/hub_settings.h"

#include <ctype.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/status.h"
#include "base/text.h"

enum {
    DEFAULT_TIMEOUT_S = 10,
    LONGEST_TIMEOUT_S = 24 * 60 * 60,
};

// An empty variable counts as unset.
static const char *variable_or(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_switched_on(const char *name)
{
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(variable_or(name, ""), words[i]) == 0) {
            return true;
        }
    }
    return false;
}

// A unit file or a container's settings pass "~" on as it is.
static struct path expand_home(const char *path)
{
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0')) {
        return path_format("%s", path);
    }
    const char *home = variable_or("HOME", NULL);
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : "/nonexistent";
    }
    return path_format("%s%s", home, path + 1);
}

static kvf_status read_timeout(const char *name, uint64_t *seconds)
{
    if (parse_count(variable_or(name, "0"), seconds) != KVF_OK) {
        return FAIL(KVF_INVALID, "%s: %s of seconds", name, kvf_last_error());
    }
    *seconds = *seconds == 0 ? DEFAULT_TIMEOUT_S : MIN(*seconds, LONGEST_TIMEOUT_S);
    return KVF_OK;
}

static kvf_status read_token(const char *home, char token[HUB_TOKEN_BYTES])
{
    struct path usual_file = path_format("%s/token", home);
    struct path file = expand_home(variable_or("HF_TOKEN_PATH", usual_file.text));
    const char *given = variable_or("HF_TOKEN", variable_or("HUGGING_FACE_HUB_TOKEN", NULL));
    char saved[HUB_TOKEN_BYTES] = "";
    if (!given) {
        read_text_file(file.text, saved, sizeof saved);
    }
    const char *start = given ? given : saved;
    start += strspn(start, " \t\r\n");
    size_t length = 0;
    while (isgraph((unsigned char)start[length])) {
        length++;
    }
    if (start[length + strspn(start + length, " \t\r\n")] != '\0' || length >= HUB_TOKEN_BYTES) {
        return FAIL(KVF_INVALID, "%s does not hold a token, which is one word of ASCII",
                    given ? "HF_TOKEN" : file.text);
    }
    snprintf(token, HUB_TOKEN_BYTES, "%.*s", (int)length, start);
    return KVF_OK;
}

kvf_status hub_settings_read(struct hub_settings *settings)
{
    struct path usual_home =
        path_format("%s/huggingface", variable_or("XDG_CACHE_HOME", "~/.cache"));
    struct path home = expand_home(variable_or("HF_HOME", usual_home.text));
    struct path usual_cache = path_format("%s/hub", home.text);
    *settings = (struct hub_settings){
        .cache = expand_home(
            variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", usual_cache.text))),
        .endpoint = path_format("%s", variable_or("HF_ENDPOINT", "https://huggingface.co")),
        .authority_file =
            variable_or("SSL_CERT_FILE",
                        variable_or("REQUESTS_CA_BUNDLE", variable_or("CURL_CA_BUNDLE", NULL))),
        .authority_folder = variable_or("SSL_CERT_DIR", NULL),
        .is_offline = is_switched_on(variable_or("HF_HUB_OFFLINE", NULL) ? "HF_HUB_OFFLINE"
                                                                         : "TRANSFORMERS_OFFLINE"),
        .allows_bar = !is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    };
    if (settings->cache.text[0] == '\0') {
        return FAIL(KVF_INVALID, "the path in HF_HUB_CACHE or HF_HOME is too long");
    }
    char *endpoint = settings->endpoint.text;
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--) {
        endpoint[length - 1] = '\0';
    }
    TRY(read_timeout("HF_HUB_ETAG_TIMEOUT", &settings->metadata_timeout_s));
    TRY(read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &settings->stall_timeout_s));
    return is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? KVF_OK
                                                           : read_token(home.text, settings->token);
}
