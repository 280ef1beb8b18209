#include "engine/checkpoint/hub_cache.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/checkpoint/json_file.h"

enum {
    MAX_ID_PART_BYTES = 96,
    MAX_NAME_BYTES = 512,
    // A team may share a cache, so the umask alone decides who can use it.
    FILE_MODE = 0666,
    FOLDER_MODE = 0777,
};

bool is_hex(const char *text, size_t digit_count)
{
    return strspn(text, "0123456789abcdef") == digit_count && text[digit_count] == '\0';
}

bool hub_commit_parse(const char *text, struct hub_commit *commit)
{
    if (!is_hex(text, SHA1_DIGITS)) {
        return false;
    }
    memcpy(commit->text, text, sizeof commit->text);
    return true;
}

static bool is_id_part(const char *part, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        bool is_inside = i > 0 && i + 1 < length;
        if (!isalnum((unsigned char)part[i]) && !strchr(is_inside ? "_-." : "_", part[i])) {
            return false;
        }
    }
    return length > 0 && length <= MAX_ID_PART_BYTES;
}

bool hub_is_model_id(const char *text)
{
    const char *slash = strchr(text, '/');
    return is_id_part(text, strcspn(text, "/")) &&
           (!slash || is_id_part(slash + 1, strlen(slash + 1))) && !strstr(text, "--") &&
           !strstr(text, "..");
}

bool hub_is_safe_name(const char *name)
{
    for (const char *letter = name; *letter; letter++) {
        if (iscntrl((unsigned char)*letter)) {
            return false;
        }
    }
    struct path framed = path_format("/%s/", name);
    return strlen(name) <= MAX_NAME_BYTES && !strstr(framed.text, "//") &&
           !strstr(framed.text, "/./") && !strstr(framed.text, "/../");
}

struct hub_cache hub_cache_of(const char *root, const char *model)
{
    const char *slash = strchr(model, '/');
    struct path name = slash
                           ? path_format("models--%.*s--%s", (int)(slash - model), model, slash + 1)
                           : path_format("models--%s", model);
    return (struct hub_cache){path_format("%s/%s", root, name.text),
                              path_format("%s/.locks/%s", root, name.text)};
}

struct path hub_cache_snapshot(const struct hub_cache *cache, const struct hub_commit *commit)
{
    return path_format("%s/snapshots/%s", cache->folder.text, commit->text);
}

struct path hub_cache_blob(const struct hub_cache *cache, const char *hash)
{
    return path_format("%s/blobs/%s", cache->folder.text, hash);
}

static struct path absence_mark(const struct hub_cache *cache, const struct hub_commit *commit,
                                const char *name)
{
    return path_format("%s/.no_exist/%s/%s", cache->folder.text, commit->text, name);
}

bool hub_cache_has(const struct hub_cache *cache, const struct hub_commit *commit, const char *name)
{
    struct path path = path_format("%s/%s", hub_cache_snapshot(cache, commit).text, name);
    return access(path.text, F_OK) == 0;
}

bool hub_cache_knows_absent(const struct hub_cache *cache, const struct hub_commit *commit,
                            const char *name)
{
    if (access(absence_mark(cache, commit, name).text, F_OK) == 0) {
        return true;
    }
    json_t *tree = NULL;
    json_file_read(cache->folder.text, path_format("trees/%s.json", commit->text).text, &tree);
    const json_t *files = json_object_get(tree, "files");
    bool is_absent = json_integer_value(json_object_get(tree, "format_version")) == 1 &&
                     json_is_object(files) && !json_object_get(files, name);
    json_decref(tree);
    return is_absent;
}

bool hub_cache_read_ref(const struct hub_cache *cache, const char *revision,
                        struct hub_commit *commit)
{
    char text[2 * SHA1_DIGITS];
    if (!read_text_file(path_format("%s/refs/%s", cache->folder.text, revision).text, text,
                        sizeof text)) {
        return false;
    }
    text[strcspn(text, "\r\n")] = '\0';
    return hub_commit_parse(text, commit);
}

kvf_status hub_cache_write_failed(const char *path, int error_number)
{
    bool is_full = error_number == ENOSPC || error_number == EDQUOT;
    return FAIL(KVF_IO_ERROR, "cannot write %s: %s: %s", path, error_text(error_number),
                is_full ? "make room and the download will resume, or set HF_HOME to another disk"
                        : "set HF_HOME to a folder that you can write");
}

// Makes every folder that is followed by a slash.
static kvf_status make_parents(struct path path)
{
    for (char *slash = strchr(path.text, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (slash > path.text && mkdir(path.text, FOLDER_MODE) != 0 && errno != EEXIST) {
            return hub_cache_write_failed(path.text, errno);
        }
        *slash = '/';
    }
    return KVF_OK;
}

// Two containers that share a cache may have the same process id.
static struct path draft_of(const struct path *path)
{
    return path_format("%s.%x-%jx.tmp", path->text, (unsigned)getpid(), (uintmax_t)clock_now_ns());
}

static kvf_status replace_file(struct path path, const char *text)
{
    TRY(make_parents(path));
    struct path draft = draft_of(&path);
    int fd = open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, FILE_MODE);
    if (fd < 0) {
        return hub_cache_write_failed(path.text, errno);
    }
    errno = ENOSPC; // what a short write means
    bool is_written = write(fd, text, strlen(text)) == (ssize_t)strlen(text) &&
                      rename(draft.text, path.text) == 0;
    int error = errno;
    close(fd);
    if (!is_written) {
        unlink(draft.text);
        return hub_cache_write_failed(path.text, error);
    }
    return KVF_OK;
}

void hub_cache_note_absent(const struct hub_cache *cache, const struct hub_commit *commit,
                           const char *name)
{
    struct path mark = absence_mark(cache, commit, name);
    if (access(mark.text, F_OK) != 0 && replace_file(mark, "") != KVF_OK) {
        LOG_DEBUG("%s", kvf_last_error());
    }
}

void hub_cache_write_ref(const struct hub_cache *cache, const char *revision,
                         const struct hub_commit *commit)
{
    struct hub_commit known;
    if (hub_cache_read_ref(cache, revision, &known) && strcmp(known.text, commit->text) == 0) {
        return;
    }
    struct path ref = path_format("%s/refs/%s", cache->folder.text, revision);
    if (replace_file(ref, commit->text) != KVF_OK) {
        LOG_WARNING("%s", kvf_last_error());
    }
}

kvf_status hub_cache_prepare(const struct hub_cache *cache)
{
    TRY(make_parents(hub_cache_blob(cache, "")));
    return make_parents(path_format("%s/", cache->locks.text));
}

kvf_status hub_cache_lock(const struct hub_cache *cache, const char *hash, int *fd)
{
    struct path path = path_format("%s/%s.lock", cache->locks.text, hash);
    for (;;) {
        *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, FILE_MODE);
        if (*fd < 0) {
            return hub_cache_write_failed(path.text, errno);
        }
        int result = flock(*fd, LOCK_EX | LOCK_NB);
        if (result != 0 && errno == EWOULDBLOCK) {
            LOG_INFO("waiting for another process's download, which holds %s", path.text);
            result = (int)TEMP_FAILURE_RETRY(flock(*fd, LOCK_EX));
        }
        // Some cluster file systems have no locks. Two writers then put the same bytes in the
        // same places.
        if (result != 0) {
            LOG_WARNING("going on without a lock on %s: %s", path.text, error_text(errno));
            return KVF_OK;
        }
        // Python's filelock may remove the file as it lets go.
        struct stat status;
        if (fstat(*fd, &status) != 0 || status.st_nlink > 0) {
            return KVF_OK;
        }
        close(*fd);
    }
}

kvf_status hub_cache_link(const struct hub_cache *cache, const struct hub_commit *commit,
                          const char *name, const char *hash)
{
    struct path link = path_format("%s/%s", hub_cache_snapshot(cache, commit).text, name);
    struct path target = path_format("../../blobs/%s", hash);
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        target = path_format("../%s", target.text);
    }
    TRY(make_parents(link));
    struct path draft = draft_of(&link);
    if (symlink(target.text, draft.text) != 0 || rename(draft.text, link.text) != 0) {
        int error = errno;
        unlink(draft.text);
        return hub_cache_write_failed(link.text, error);
    }
    return KVF_OK;
}
