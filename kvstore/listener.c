#include "kvstore/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/text.h"
#include "kvstore/wire.h"

// Whoever can open the socket can read the pool.
static kvf_status restrict_access(const char *path, const char *group)
{
    gid_t group_id = (gid_t)-1;
    if (group) {
        struct group entry;
        struct group *found = NULL;
        char storage[16384];
        uint64_t number = 0;
        getgrnam_r(group, &entry, storage, sizeof storage, &found);
        if (!found && (parse_count(group, &number) != KVF_OK || number >= UINT32_MAX)) {
            return FAIL(KVF_INVALID, "--socket-group: there is no group '%s'", group);
        }
        group_id = found ? found->gr_gid : (gid_t)number;
    }
    if (lchown(path, (uid_t)-1, group_id) != 0 || chmod(path, group ? 0660 : 0600) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot set who may open %s: %s", path, error_text(errno));
    }
    return KVF_OK;
}

// The lock keeps out other stores, but the socket may be that of a program that knows no lock.
static kvf_status check_abandoned(const char *path)
{
    struct sockaddr_un address;
    TRY(wire_address(path, &address));
    int fd = private_fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make a socket: %s", error_text(errno));
    }
    int error = connect(fd, (struct sockaddr *)&address, sizeof address) == 0 ? 0 : errno;
    close_fd(&fd);
    if (error == ENOENT || error == ECONNREFUSED) {
        return KVF_OK;
    }
    // EAGAIN is a full backlog, and EPROTOTYPE a live socket of another type.
    if (error == 0 || error == EAGAIN || error == EPROTOTYPE) {
        return FAIL(KVF_BUSY, "another program is listening on %s: name another socket", path);
    }
    return FAIL(KVF_IO_ERROR, "cannot tell whether %s is in use: %s", path, error_text(error));
}

kvf_status listener_claim(struct listener *listener, const char *socket_path, const char *group)
{
    *listener = (struct listener){.path = path_format("%s", socket_path), .lock_fd = -1, .fd = -1};
    struct stat status;
    if (lstat(socket_path, &status) == 0 && !S_ISSOCK(status.st_mode)) {
        return FAIL(KVF_INVALID, "%s exists and is not a socket", socket_path);
    }
    // The file stays for good: if it were removed, two stores could each lock one of its name.
    struct path lock_path = path_format("%s.lock", socket_path);
    listener->lock_fd =
        private_fd(open(lock_path.text, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
    if (listener->lock_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make a socket in %s: %s", path_parent(socket_path).text,
                    error_text(errno));
    }
    if (flock(listener->lock_fd, LOCK_EX | LOCK_NB) != 0) {
        return errno == EWOULDBLOCK
                   ? FAIL(KVF_PENDING, "another store is serving %s", socket_path)
                   : FAIL(KVF_IO_ERROR, "cannot lock %s: %s", lock_path.text, error_text(errno));
    }
    TRY(check_abandoned(socket_path));
    bool is_ours = fstat(listener->lock_fd, &status) == 0 && status.st_uid == geteuid();
    return is_ours ? restrict_access(lock_path.text, group) : KVF_OK;
}

kvf_status listener_listen(struct listener *listener, const char *group)
{
    const char *path = listener->path.text;
    struct sockaddr_un address;
    TRY(wire_address(path, &address));
    unlink(path);
    listener->fd = private_fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (listener->fd < 0 || bind(listener->fd, (struct sockaddr *)&address, sizeof address) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot bind %s: %s", path, error_text(errno));
    }
    TRY(restrict_access(path, group)); // nobody can connect before the listen
    if (listen(listener->fd, SOMAXCONN) != 0) {
        return FAIL(KVF_IO_ERROR, "cannot listen on %s: %s", path, error_text(errno));
    }
    return KVF_OK;
}

void listener_stop(struct listener *listener)
{
    if (listener->fd >= 0) {
        unlink(listener->path.text);
    }
    close_fd(&listener->fd);
}

void listener_close(struct listener *listener)
{
    listener_stop(listener);
    close_fd(&listener->lock_fd);
}
