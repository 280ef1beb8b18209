// The fingerprint of a checkpoint: a hash over the names and the SHA-256s of its weight files.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/files.h"
#include "base/status.h"

enum {
    READ_BYTES = 1 << 20,
    MOST_LINKS = 8,
    // File times are coarse: a file younger than this could change again and keep its times.
    SETTLED_SECONDS = 2,
};

static int is_weight_file(const struct dirent *entry)
{
    static const char *const endings[] = {".safetensors", ".bin", ".pt", ".pth", ".gguf"};
    const char *ending = strrchr(entry->d_name, '.');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++) {
        if (strcmp(ending, endings[i]) == 0) {
            return 1;
        }
    }
    return 0;
}

// Not alphasort, whose order follows the locale.
static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static bool read_blob_name(const char *path, kvf_digest *digest)
{
    struct path folder;
    const char *name = strrchr(path, '/');
    return name && digest_from_hex(name + 1, digest) &&
           realpath(path_parent(path).text, folder.text) &&
           strcmp(strrchr(folder.text, '/'), "/blobs") == 0 && access(path, F_OK) == 0;
}

// In the Hugging Face cache a weight file is a link to blobs/<its SHA-256>. That may be a link in
// turn, to a file that models share under another kind of hash.
static bool read_hub_name(const char *path, kvf_digest *digest)
{
    struct path place = path_format("%s", path);
    for (int i = 0; i < MOST_LINKS; i++) {
        struct path target = {0};
        if (read_blob_name(place.text, digest)) {
            return true;
        }
        if (readlink(place.text, target.text, sizeof target.text - 1) < 0) {
            break;
        }
        place = target.text[0] == '/'
                    ? target
                    : path_format("%s/%s", path_parent(place.text).text, target.text);
    }
    return false;
}

static struct path cache_directory(void)
{
    const char *cache = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (cache && *cache) {
        return path_format("%s/kvferry/file-hashes", cache);
    }
    return path_format("%s/.cache/kvferry/file-hashes", home ? home : "/nonexistent");
}

// No program can set a file's change time, so new content always gives a new name.
static struct path cache_entry(const struct stat *file)
{
    return path_format("%s/%jx-%jx-%jx-%jx.%lx-%jx.%lx", cache_directory().text,
                       (uintmax_t)file->st_dev, (uintmax_t)file->st_ino, (uintmax_t)file->st_size,
                       (uintmax_t)file->st_mtim.tv_sec, (unsigned long)file->st_mtim.tv_nsec,
                       (uintmax_t)file->st_ctim.tv_sec, (unsigned long)file->st_ctim.tv_nsec);
}

static kvf_status hash_content(int fd, const char *path, kvf_digest *digest)
{
    char *block = malloc(READ_BYTES);
    if (!block) {
        return FAIL_NO_MEMORY();
    }
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    struct hasher hasher = hasher_start_plain();
    ssize_t length = 0;
    while ((length = TEMP_FAILURE_RETRY(read(fd, block, READ_BYTES))) > 0) {
        hasher_add(&hasher, block, (size_t)length);
    }
    int error = errno;
    free(block);
    *digest = hasher_finish(&hasher);
    return length == 0 ? KVF_OK : FAIL(KVF_IO_ERROR, "cannot read %s: %s", path, error_text(error));
}

static kvf_status hash_open_file(int fd, const char *path, kvf_digest *digest)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode)) {
        return FAIL(KVF_INVALID, "%s is not a regular file", path);
    }
    struct path entry = cache_entry(&file);
    struct digest_text cached;
    if (read_text_file(entry.text, cached.text, sizeof cached.text) &&
        digest_from_hex(cached.text, digest)) {
        return KVF_OK;
    }
    bool is_settled = (uint64_t)file.st_ctim.tv_sec + SETTLED_SECONDS < clock_wall_us() / 1000000;
    TRY(hash_content(fd, path, digest));
    if (fstat(fd, &file) != 0 || strcmp(entry.text, cache_entry(&file).text) != 0) {
        return FAIL(KVF_IO_ERROR, "%s changed while it was being read", path);
    }
    // The cache is only a saving, so a home that cannot be written is no error.
    if (is_settled && make_directories(cache_directory().text) == KVF_OK) {
        write_text_file(entry.text, digest_to_hex(digest).text);
    }
    return KVF_OK;
}

static kvf_status add_file(struct hasher *hasher, const char *path, const char *name)
{
    kvf_digest digest;
    if (!read_hub_name(path, &digest)) {
        int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (fd < 0) {
            return FAIL(KVF_IO_ERROR, "cannot open %s: %s", path, error_text(errno));
        }
        kvf_status status = hash_open_file(fd, path, &digest);
        close(fd);
        TRY(status);
    }
    hasher_add_text(hasher, name);
    hasher_add(hasher, &digest, sizeof digest);
    return KVF_OK;
}

static kvf_status add_folder(struct hasher *hasher, const char *path)
{
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_weight_file, by_name);
    if (count < 0) {
        return errno == ENOTDIR ? add_file(hasher, path, "")
                                : FAIL(KVF_IO_ERROR, "cannot open %s: %s", path, error_text(errno));
    }
    kvf_status status =
        count > 0 ? KVF_OK
                  : FAIL(KVF_INVALID,
                         "%s has no weights: no .safetensors, .bin, .pt, .pth or .gguf file", path);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (status == KVF_OK) {
            status = add_file(hasher, path_format("%s/%s", path, name).text, name);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

kvf_status kvf_fingerprint(const char *checkpoint_path, kvf_digest *fingerprint)
{
    if (!checkpoint_path) {
        return FAIL(KVF_INVALID, "checkpoint_path is NULL");
    }
    struct hasher hasher = hasher_start("kvferry weights 1");
    TRY(add_folder(&hasher, checkpoint_path));
    *fingerprint = hasher_finish(&hasher);
    return KVF_OK;
}
