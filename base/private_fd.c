#include "base/private_fd.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

// The kernel's default ceiling on descriptors; higher ones are merely inherited.
enum {
    MAX_FD = 1 << 20,
    WORD_BITS = 64
};

static _Atomic uint64_t marked[MAX_FD / WORD_BITS];
static pthread_once_t handler_once = PTHREAD_ONCE_INIT;

static void close_marked(void)
{
    for (int word = 0; word < MAX_FD / WORD_BITS; word++) {
        uint64_t bits = marked[word] ? atomic_exchange(&marked[word], 0) : 0;
        for (; bits != 0; bits &= bits - 1) {
            close(word * WORD_BITS + __builtin_ctzll(bits));
        }
    }
}

static void install_handler(void)
{
    pthread_atfork(NULL, NULL, close_marked);
}

int private_fd(int fd)
{
    if (fd >= 0 && fd < MAX_FD) {
        pthread_once(&handler_once, install_handler);
        marked[fd / WORD_BITS] |= (uint64_t)1 << (fd % WORD_BITS);
    }
    return fd;
}

void close_fd(int *fd)
{
    if (*fd < 0) {
        return;
    }
    if (*fd < MAX_FD) {
        marked[*fd / WORD_BITS] &= ~((uint64_t)1 << (*fd % WORD_BITS));
    }
    close(*fd);
    *fd = -1;
}
