#include "kvstore/disk/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "kvstore/protocol.h"

#define FORMAT_FILE "FORMAT"
#define DATA_FILE "data"
#define INDEX_FILE "index"
#define PURGE_LOG_FILE "purges"
#define FORMAT_PREFIX "kvferry disk format "

static bool has_file(const struct directory *directory, const char *name)
{
    return faccessat(directory->fd, name, F_OK, 0) == 0;
}

static struct path file_path(const struct directory *directory, const char *name)
{
    return path_format("%s/%s", directory->path.text, name);
}

struct path directory_index_path(const struct directory *directory)
{
    return file_path(directory, INDEX_FILE);
}

struct path directory_purge_log_path(const struct directory *directory)
{
    return file_path(directory, PURGE_LOG_FILE);
}

static void make_label(struct directory *directory)
{
    memcpy(directory->label, directory->path.text, sizeof directory->label);
    json_t *valid = json_string(directory->label);
    for (char *letter = directory->label; !valid && *letter; letter++) {
        *letter = (char)((unsigned char)*letter < 0x80 ? *letter : '?');
    }
    json_decref(valid);
}

static kvf_status read_format(struct directory *directory)
{
    const char *path = directory->path.text;
    char text[64];
    if (!read_text_file(file_path(directory, FORMAT_FILE).text, text, sizeof text)) {
        if (errno != ENOENT) {
            return FAIL(KVF_IO_ERROR, "cannot read %s/" FORMAT_FILE ": %s", path,
                        error_text(errno));
        }
        bool is_taken = has_file(directory, DATA_FILE) || has_file(directory, INDEX_FILE) ||
                        has_file(directory, PURGE_LOG_FILE);
        directory->state = is_taken ? DIRECTORY_FOREIGN : DIRECTORY_NEW;
        set_last_error("%s has no " FORMAT_FILE " file%s", path,
                       is_taken ? ", but one named " DATA_FILE ", " INDEX_FILE " or " PURGE_LOG_FILE
                                : "");
        return KVF_OK;
    }
    text[strcspn(text, "\r\n")] = '\0';
    bool is_current = strcmp(text, path_format(FORMAT_PREFIX "%d", DISK_FORMAT_VERSION).text) == 0;
    directory->state = is_current ? DIRECTORY_CURRENT : DIRECTORY_FOREIGN;
    set_last_error("%s/" FORMAT_FILE " says '%s', and kvferry %s reads format %d", path, text,
                   kvf_version(), DISK_FORMAT_VERSION);
    return KVF_OK;
}

kvf_status directory_claim(struct directory *directory, const char *path)
{
    *directory = (struct directory){.path = path_format("%s", path), .data_fd = -1};
    make_label(directory);
    directory->fd = private_fd(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (directory->fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot open the directory %s: %s", path, error_text(errno));
    }
    if (flock(directory->fd, LOCK_EX | LOCK_NB) != 0) {
        return errno == EWOULDBLOCK
                   ? FAIL(KVF_BUSY, "%s is in use by another store, or is named twice", path)
                   : FAIL(KVF_IO_ERROR, "cannot lock %s: %s", path, error_text(errno));
    }
    return read_format(directory);
}

static kvf_status start_afresh(struct directory *directory)
{
    static const char *const names[] = {INDEX_FILE, PURGE_LOG_FILE, DATA_FILE};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (unlinkat(directory->fd, names[i], 0) != 0 && errno != ENOENT) {
            return FAIL(KVF_IO_ERROR, "cannot remove %s: %s", file_path(directory, names[i]).text,
                        error_text(errno));
        }
    }
    TRY(write_text_file(file_path(directory, FORMAT_FILE).text,
                        path_format(FORMAT_PREFIX "%d\n", DISK_FORMAT_VERSION).text));
    directory->state = DIRECTORY_CURRENT;
    return KVF_OK;
}

// Some file systems take the flag and then refuse the reads.
static bool turn_on_direct_io(int fd)
{
    _Alignas(PAGE_BYTES) char page[PAGE_BYTES];
    if (fcntl(fd, F_SETFL, O_DIRECT) != 0) {
        return false;
    }
    if (pread(fd, page, sizeof page, 0) < 0 && errno == EINVAL) {
        fcntl(fd, F_SETFL, 0);
        return false;
    }
    return true;
}

static kvf_status open_data(struct directory *directory, int flags, struct stat *status)
{
    directory->data_fd = private_fd(openat(directory->fd, DATA_FILE, flags | O_CLOEXEC, 0600));
    if (directory->data_fd < 0 || fstat(directory->data_fd, status) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot open %s: %s", file_path(directory, DATA_FILE).text,
                    error_text(errno));
    }
    return KVF_OK;
}

kvf_status directory_open_data(struct directory *directory)
{
    struct stat status;
    TRY(open_data(directory, O_RDONLY, &status));
    directory->data_bytes = (uint64_t)status.st_size;
    directory->has_direct_io = turn_on_direct_io(directory->data_fd);
    return KVF_OK;
}

static kvf_status size_data(struct directory *directory, const struct stat *status)
{
    const char *path = directory->path.text;
    uint64_t allocated_bytes = (uint64_t)status->st_blocks * 512;
    struct statvfs space;
    if (fstatvfs(directory->data_fd, &space) == 0 && space.f_blocks > 0 &&
        directory->data_bytes > allocated_bytes + space.f_bavail * space.f_frsize) {
        return FAIL(KVF_IO_ERROR, "%s has room for %s, and needs %s: lower --disk-size", path,
                    format_size(allocated_bytes + space.f_bavail * space.f_frsize).text,
                    format_size(directory->data_bytes).text);
    }
    off_t size = (off_t)directory->data_bytes;
    bool is_sized = (fallocate(directory->data_fd, 0, 0, size) == 0 || errno == EOPNOTSUPP) &&
                    ftruncate(directory->data_fd, size) == 0 && fsync(directory->fd) == 0;
    if (!is_sized) {
        return FAIL(KVF_IO_ERROR, "cannot allocate %s in %s: %s",
                    format_size(directory->data_bytes).text, path, error_text(errno));
    }
    return KVF_OK;
}

kvf_status directory_prepare(struct directory *directory, uint64_t budget_bytes)
{
    if (directory->state == DIRECTORY_FOREIGN) {
        LOG_WARNING("discarding the cache in %s, as asked", directory->path.text);
    }
    if (directory->state != DIRECTORY_CURRENT) {
        TRY(start_afresh(directory));
    }
    directory->lost_data = !has_file(directory, DATA_FILE) && has_file(directory, INDEX_FILE);
    if (directory->lost_data) {
        LOG_WARNING("the data file of %s is gone: its chunks will be misses", directory->path.text);
    }
    uint64_t share_bytes = MAX(MIN(budget_bytes / 16, GIB), budget_bytes / 2048);
    directory->index_bytes = MAX(share_bytes, MIB);
    directory->data_bytes = round_down(budget_bytes - directory->index_bytes, MIB);
    struct stat status;
    TRY(open_data(directory, O_RDWR | O_CREAT, &status));
    TRY(size_data(directory, &status));
    directory->has_direct_io = turn_on_direct_io(directory->data_fd);
    return KVF_OK;
}

bool directory_is_intact(const struct directory *directory)
{
    struct stat status;
    return fstat(directory->data_fd, &status) == 0 && status.st_nlink > 0 &&
           has_file(directory, INDEX_FILE);
}

void directory_close(struct directory *directory)
{
    close_fd(&directory->data_fd);
    close_fd(&directory->fd);
}
