// The command line of `kvferry serve`.
#ifndef KVFERRY_TOOLS_COMMANDS_SERVE_OPTIONS_H
#define KVFERRY_TOOLS_COMMANDS_SERVE_OPTIONS_H

#include "base/options.h"
#include "engine/api/api.h"
#include "engine/setup.h"
#include "tools/commands/flags.h"

// It points into itself and into the arguments. The folder and the API's objects are left to fill,
// and so is the socket of an embedded store that has none.
struct serve_options {
    const char *model;
    const char *revision;
    const char *chat_template;
    bool no_tokenizer;
    struct engine_params engine;
    struct api_params api;

    enum dtype dtype;
    struct listen_address address;
    struct buffer store_words;
};

extern const struct flag serve_flags[];

// Free `store_words` whatever is returned.
kvf_status serve_options_read(const char *const *arguments, struct serve_options *options);

#endif
