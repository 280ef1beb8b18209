#include "transport/manners.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"

void signals_save(struct saved_signals *saved)
{
    *saved = (struct saved_signals){0};
    for (int number = 1; number < STANDARD_SIGNALS; number++) {
        sigaction(number, NULL, &saved->actions[number]);
    }
    sigaltstack(NULL, &saved->stack);
}

static bool is_of_a_library(const struct sigaction *action)
{
    static const char *const libraries[] = {"/libucs", "/libfabric", "/libinfinipath", "/libpsm"};
    Dl_info info;
    if (!dladdr((void *)action->sa_handler, &info) || !info.dli_fname) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        if (strstr(info.dli_fname, libraries[i])) {
            return true;
        }
    }
    return false;
}

void signals_restore(const struct saved_signals *saved)
{
    for (int number = 1; number < STANDARD_SIGNALS; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 &&
            now.sa_handler != saved->actions[number].sa_handler && is_of_a_library(&now)) {
            sigaction(number, &saved->actions[number], NULL);
        }
    }
    sigaltstack(&saved->stack, NULL);
}

// Only a variable stops the hooks, and UCX reads it as it loads. setenv could free the list under
// another thread's getenv, so a copy stands in for that moment, and is never freed.
static kvf_status load_without_hooks(const char *name, const struct backend **backend)
{
    static char **stand_in;
    char **original = environ;
    if (stand_in || !original || getenv("UCX_MEM_EVENTS")) {
        return module_load(name, (const void **)backend);
    }
    size_t count = 0;
    while (original[count]) {
        count++;
    }
    stand_in = calloc(count + 2, sizeof *stand_in);
    if (!stand_in) {
        return FAIL_NO_MEMORY();
    }
    static char variable[] = "UCX_MEM_EVENTS=no";
    memcpy(stand_in, original, count * sizeof *stand_in);
    stand_in[count] = variable;
    environ = stand_in;
    kvf_status status = module_load(name, (const void **)backend);
    if (environ == stand_in) {
        environ = original;
    }
    return status;
}

kvf_status backend_load(const char *name, bool uses_rdma, const struct backend **backend)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    struct saved_signals signals;
    signals_save(&signals);
    kvf_status status = strcmp(name, "ucx") == 0 && !uses_rdma
                            ? load_without_hooks(name, backend)
                            : module_load(name, (const void **)backend);
    signals_restore(&signals);
    pthread_mutex_unlock(&lock);
    return status;
}
