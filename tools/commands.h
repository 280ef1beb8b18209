// The subcommands of `kvferry`.
#ifndef KVFERRY_TOOLS_COMMANDS_H
#define KVFERRY_TOOLS_COMMANDS_H

#include "base/options.h"

struct command {
    const char *name;
    const char *usage; // what follows the name
    const char *summary;
    const struct flag *flags;
    const char *details; // for --help, or NULL

    // After any other status than KVF_OK, main prints kvf_last_error.
    kvf_status (*run)(const char *const *arguments);
};

extern const struct command store_command;
extern const struct command serve_command;
extern const struct command route_command;
extern const struct command stat_command;
extern const struct command purge_command;
extern const struct command check_command;
extern const struct command doctor_command;
extern const struct command replay_command;
extern const struct command bench_command;
extern const struct command bench_serve_command; // which bench_command runs

#endif
