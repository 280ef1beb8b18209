#include "engine/checkpoint/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <openssl/evp.h>

#include "base/digest.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/checkpoint/download_progress.h"

enum {
    MAX_FRUITLESS_TRIES = 8
};

struct batch {
    struct hub_http *http;
    const struct hub_cache *cache;
    const struct hub_commit *commit;
    struct hub_file *files;
    size_t file_count;
    uint64_t finished_bytes; // in the files before the present one
    struct progress progress;
};

// A blob on its way. Its file outlives a failure or a kill, for the next run to go on from.
struct partial {
    struct batch *batch;
    const struct hub_file *file;
    struct path path;
    int fd;
    uint64_t size_bytes;
    EVP_MD_CTX *hash; // of those bytes
};

static struct path partial_path(const struct batch *batch, const struct hub_file *file)
{
    return path_format("%s.incomplete", hub_cache_blob(batch->cache, file->hash).text);
}

static bool has_blob(const struct batch *batch, const struct hub_file *file)
{
    struct stat blob;
    return stat(hub_cache_blob(batch->cache, file->hash).text, &blob) == 0 &&
           (uint64_t)blob.st_size == file->size_bytes;
}

// Starts the hash, and feeds it what an earlier run left in the file.
static kvf_status resume(struct partial *partial)
{
    bool is_git = strlen(partial->file->hash) == SHA1_DIGITS;
    if (!EVP_DigestInit_ex(partial->hash, is_git ? EVP_sha1() : EVP_sha256(), NULL)) {
        return FAIL(KVF_UNSUPPORTED, "OpenSSL refuses %s", is_git ? "SHA-1" : "SHA-256");
    }
    if (is_git) {
        struct path header = path_format("blob %" PRIu64, partial->file->size_bytes);
        EVP_DigestUpdate(partial->hash, header.text, strlen(header.text) + 1);
    }
    struct stat status;
    uint64_t present_bytes = fstat(partial->fd, &status) == 0 ? (uint64_t)status.st_size : 0;
    char piece[64 * KIB];
    for (partial->size_bytes = 0; partial->size_bytes < present_bytes;) {
        ssize_t size = pread(partial->fd, piece, sizeof piece, (off_t)partial->size_bytes);
        if (size <= 0) {
            return FAIL(KVF_IO_ERROR, "cannot read %s: %s", partial->path.text,
                        error_text(size < 0 ? errno : ENODATA));
        }
        EVP_DigestUpdate(partial->hash, piece, (size_t)size);
        partial->size_bytes += (uint64_t)size;
    }
    return KVF_OK;
}

static kvf_status append(void *context, const void *bytes, size_t size)
{
    struct partial *partial = context;
    struct batch *batch = partial->batch;
    if (size > partial->file->size_bytes - partial->size_bytes) {
        return FAIL(KVF_CORRUPT, "%s is longer than the hub said", partial->file->name);
    }
    for (size_t done = 0; done < size;) {
        ssize_t written = TEMP_FAILURE_RETRY(pwrite(partial->fd, (const char *)bytes + done,
                                                    size - done, partial->size_bytes + done));
        if (written <= 0) {
            return hub_cache_write_failed(partial->path.text, written < 0 ? errno : ENOSPC);
        }
        done += (size_t)written;
    }
    EVP_DigestUpdate(partial->hash, bytes, size);
    partial->size_bytes += size;
    progress_update(&batch->progress, batch->finished_bytes + partial->size_bytes, size);
    return KVF_OK;
}

static kvf_status receive_rest(struct partial *partial)
{
    struct batch *batch = partial->batch;
    const struct hub_file *file = partial->file;
    unsigned fruitless_tries = 0;
    while (partial->size_bytes < file->size_bytes) {
        uint64_t offset = partial->size_bytes;
        kvf_status status =
            hub_read(batch->http, batch->commit, file->name, offset, append, partial);
        progress_hide(&batch->progress);
        if (status != KVF_OK && status != KVF_UNAVAILABLE) {
            return status;
        }
        if (partial->size_bytes == file->size_bytes) {
            break;
        }
        set_last_error("%s stopped at %s of %s: %s", file->name,
                       format_size(partial->size_bytes).text, format_size(file->size_bytes).text,
                       status == KVF_OK ? "the reply ended early" : kvf_last_error());
        fruitless_tries = partial->size_bytes > offset ? 1 : fruitless_tries + 1;
        if (fruitless_tries == MAX_FRUITLESS_TRIES) {
            return KVF_UNAVAILABLE;
        }
        hub_http_pause(batch->http, fruitless_tries);
    }
    return KVF_OK;
}

static kvf_status verify(struct partial *partial)
{
    const struct hub_file *file = partial->file;
    kvf_digest digest = {0}; // a SHA-1 fills only its start
    EVP_DigestFinal_ex(partial->hash, (unsigned char *)&digest, NULL);
    if (strncmp(digest_to_hex(&digest).text, file->hash, strlen(file->hash)) != 0) {
        return FAIL(KVF_CORRUPT, "%s does not match its hash, %s", file->name, file->hash);
    }
    return KVF_OK;
}

// Wrong bytes are thrown away, so that nothing resumes from them.
static kvf_status complete(struct partial *partial)
{
    TRY(resume(partial));
    kvf_status status = receive_rest(partial);
    status = status == KVF_OK ? verify(partial) : status;
    if (status == KVF_CORRUPT && ftruncate(partial->fd, 0) != 0) {
        return hub_cache_write_failed(partial->path.text, errno);
    }
    return status;
}

static kvf_status complete_and_publish(struct partial *partial)
{
    kvf_status status = complete(partial);
    if (status == KVF_CORRUPT) {
        LOG_WARNING("%s; downloading it again", kvf_last_error());
        status = complete(partial);
    }
    if (status == KVF_CORRUPT) {
        unlink(partial->path.text);
        return FAIL(status, "%s, twice: look for a proxy or a mirror that changes it",
                    kvf_last_error());
    }
    TRY(status);
    // A blob is trusted by its name from here on, so its bytes must outlast a power cut.
    struct path blob = hub_cache_blob(partial->batch->cache, partial->file->hash);
    if (fdatasync(partial->fd) != 0 || rename(partial->path.text, blob.text) != 0) {
        int error = errno;
        return has_blob(partial->batch, partial->file) ? KVF_OK
                                                       : hub_cache_write_failed(blob.text, error);
    }
    return KVF_OK;
}

static kvf_status download_blob(struct batch *batch, const struct hub_file *file)
{
    struct partial partial = {.batch = batch, .file = file, .path = partial_path(batch, file)};
    partial.fd = open(partial.path.text, O_RDWR | O_CREAT | O_CLOEXEC, DEFFILEMODE);
    if (partial.fd < 0) {
        return hub_cache_write_failed(partial.path.text, errno);
    }
    partial.hash = EVP_MD_CTX_new();
    kvf_status status = partial.hash ? complete_and_publish(&partial) : FAIL_NO_MEMORY();
    EVP_MD_CTX_free(partial.hash);
    close(partial.fd);
    return status;
}

static kvf_status download_file(struct batch *batch, const struct hub_file *file)
{
    int lock = -1;
    TRY(hub_cache_lock(batch->cache, file->hash, &lock));
    kvf_status status = has_blob(batch, file) ? KVF_OK : download_blob(batch, file);
    if (status == KVF_OK) {
        status = hub_cache_link(batch->cache, batch->commit, file->name, file->hash);
    }
    close(lock);
    batch->finished_bytes += file->size_bytes;
    return status;
}

static uint64_t bytes_to_come(const struct batch *batch, const struct hub_file *file)
{
    struct stat partial;
    if (has_blob(batch, file)) {
        return 0;
    }
    if (stat(partial_path(batch, file).text, &partial) != 0) {
        return file->size_bytes;
    }
    return file->size_bytes - MIN(file->size_bytes, (uint64_t)partial.st_size);
}

static kvf_status check_room(const struct batch *batch, uint64_t needed_bytes, const char *what)
{
    struct statvfs disk;
    // Some network file systems report no blocks at all.
    if (statvfs(hub_cache_blob(batch->cache, "").text, &disk) != 0 || disk.f_blocks == 0) {
        return KVF_OK;
    }
    uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (needed_bytes > free_bytes) {
        return FAIL(KVF_IO_ERROR,
                    "the %s of %s need %s, and %s has %s free: make room, or set HF_HOME to "
                    "another disk",
                    what, batch->http->model, format_size(needed_bytes).text,
                    batch->http->settings->cache.text, format_size(free_bytes).text);
    }
    return KVF_OK;
}

static kvf_status download_batch(struct batch *batch, const char *what)
{
    uint64_t total_bytes = 0;
    uint64_t needed_bytes = 0;
    for (size_t i = 0; i < batch->file_count; i++) {
        TRY(hub_describe(batch->http, batch->commit, &batch->files[i]));
        if (__builtin_add_overflow(total_bytes, batch->files[i].size_bytes, &total_bytes)) {
            return FAIL(KVF_CORRUPT, "the hub gives an absurd size for %s", batch->files[i].name);
        }
        needed_bytes += bytes_to_come(batch, &batch->files[i]);
    }
    TRY(hub_cache_prepare(batch->cache));
    TRY(check_room(batch, needed_bytes, what));
    if (needed_bytes > 0) {
        LOG_INFO("downloading the %s of %s (%s) into %s", what, batch->http->model,
                 format_size(needed_bytes).text, batch->http->settings->cache.text);
    }
    batch->progress = progress_start(total_bytes, batch->http->settings->allows_bar);
    for (size_t i = 0; i < batch->file_count; i++) {
        TRY(download_file(batch, &batch->files[i]));
    }
    return KVF_OK;
}

kvf_status download_files(struct hub_http *http, const struct hub_cache *cache,
                          const struct hub_commit *commit, json_t *names, const char *what)
{
    struct batch batch = {.http = http, .cache = cache, .commit = commit};
    batch.files = calloc(json_object_size(names) + 1, sizeof *batch.files);
    if (!batch.files) {
        return FAIL_NO_MEMORY();
    }
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach(names, name, unused) {
        ASSERT(hub_is_safe_name(name));
        if (!hub_cache_has(cache, commit, name)) {
            batch.files[batch.file_count++].name = name;
        }
    }
    kvf_status status = batch.file_count > 0 ? download_batch(&batch, what) : KVF_OK;
    free(batch.files);
    return status;
}
