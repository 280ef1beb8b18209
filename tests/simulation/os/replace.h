// This folder is the operating system that the product sees in a simulation.
#ifndef KVFERRY_TESTS_SIMULATION_OS_REPLACE_H
#define KVFERRY_TESTS_SIMULATION_OS_REPLACE_H

#include <errno.h>
#include <stddef.h>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of declarations

// Declares real_NAME, which is the function as it was.
#define REAL(type, name, ...) type real_##name(__VA_ARGS__) __asm__("__real_" #name)

// Begins the function that all calls of `name` reach instead, those of LMDB and libevent too.
// CMakeLists.txt looks for lines that start with it, and tells the linker.
#define REPLACE(type, name, ...)                                                                   \
    REAL(type, name, __VA_ARGS__);                                                                 \
    type fake_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                        \
    type fake_##name(__VA_ARGS__)

// NOLINTEND(bugprone-macro-parentheses)

REAL(int, close, int fd);
REAL(void, free, void *memory);

// Zeroed memory for the simulator: it never fails, and belongs to no process. real_free frees it.
void *own_memory(size_t size);

static inline int fail_with(int error)
{
    errno = error;
    return -1;
}

#endif
