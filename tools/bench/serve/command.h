// `kvferry bench serve`: a load with reusable prefixes, on any OpenAI-compatible server.
#ifndef KVFERRY_TOOLS_BENCH_SERVE_COMMAND_H
#define KVFERRY_TOOLS_BENCH_SERVE_COMMAND_H

#include "tools/commands.h"

extern const struct command bench_serve_command;

#endif
