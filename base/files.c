#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"

struct path path_format(const char *format, ...)
{
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof path.text) {
        path.text[0] = '\0';
    }
    return path;
}

struct path path_parent(const char *path)
{
    struct path copy = path_format("%s", path);
    return path_format("%s", dirname(copy.text));
}

kvf_status make_directories(const char *path)
{
    struct path partial = path_format("%s/", path);
    for (char *slash = strchr(partial.text, '/'); slash; slash = strchr(slash + 1, '/')) {
        bool last = slash[strspn(slash, "/")] == '\0';
        *slash = '\0';
        if (slash > partial.text && mkdir(partial.text, last ? 0700 : 0755) != 0 &&
            errno != EEXIST) {
            return FAIL(KVF_IO_ERROR, "cannot create %s: %s", partial.text, error_text(errno));
        }
        *slash = '/';
    }
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode)) {
        return FAIL(KVF_INVALID, "%s is not a directory", path);
    }
    return KVF_OK;
}

bool read_text_file(const char *path, char *text, size_t text_bytes)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    ssize_t length = read(fd, text, text_bytes - 1);
    int error = errno;
    close(fd);
    errno = error;
    text[MAX(length, 0)] = '\0';
    return length >= 0;
}

static bool sync_directory(const char *path)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) {
        return false;
    }
    bool synced = fsync(fd) == 0;
    close(fd);
    return synced;
}

kvf_status write_whole_file(const char *path, const void *bytes, size_t size_bytes)
{
    struct path draft = path_format("%s.XXXXXX", path);
    int fd = mkostemp(draft.text, O_CLOEXEC);
    if (fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot write %s: %s", path, error_text(errno));
    }
    errno = ENOSPC; // what a short write means
    bool written = write(fd, bytes, size_bytes) == (ssize_t)size_bytes && fsync(fd) == 0 &&
                   rename(draft.text, path) == 0 && sync_directory(path_parent(path).text);
    int error = errno;
    close(fd);
    if (!written) {
        unlink(draft.text);
        return FAIL(KVF_IO_ERROR, "cannot write %s: %s", path, error_text(error));
    }
    return KVF_OK;
}

kvf_status write_text_file(const char *path, const char *text)
{
    return write_whole_file(path, text, strlen(text));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

void remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
