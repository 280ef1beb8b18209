// The store's socket file, and the lock that says who may serve it.
#ifndef KVFERRY_KVSTORE_LISTENER_H
#define KVFERRY_KVSTORE_LISTENER_H

#include "base/files.h"

struct listener {
    struct path path;
    int lock_fd;
    int fd;
};

// Takes the lock, or returns KVF_PENDING. Close the listener whatever is returned.
kvf_status listener_claim(struct listener *listener, const char *socket_path, const char *group);

// Replaces the socket that a dead store left, and starts listening. `group` may be NULL.
kvf_status listener_listen(struct listener *listener, const char *group);

// Removes the socket but keeps the lock, so that no successor starts before the flush is over.
void listener_stop(struct listener *listener);
void listener_close(struct listener *listener);

#endif
