// Descriptors that a forked child does not inherit.
//
// Engines fork workers that never exec, where O_CLOEXEC does nothing. Such a child would keep a
// dead store's lock, socket and RAM pool alive.
#ifndef KVFERRY_BASE_PRIVATE_FD_H
#define KVFERRY_BASE_PRIVATE_FD_H

// Marks `fd` and returns it, with errno intact: `private_fd(open(...))`. -1 passes through.
int private_fd(int fd);

// Closes a descriptor, marked or not, and sets it to -1. Does nothing for -1.
void close_fd(int *fd);

#endif
