#include "transport/signals.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "base/util.h"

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
