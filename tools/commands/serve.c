#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "engine/checkpoint/hub.h"
#include "tools/commands.h"
#include "tools/commands/serve_options.h"

static kvf_status run_engine(struct serve_options *options)
{
    TRY(engine_open(&options->engine, &options->api.engine));
    kvf_status status = api_serve(&options->api);
    engine_close(options->api.engine);
    return status;
}

// An embedded store that is given no --socket is this engine's alone.
static kvf_status run_with_socket(struct serve_options *options)
{
    if (options->engine.socket_path || !options->engine.store_flags) {
        return run_engine(options);
    }
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    struct path folder = path_format("%s/kvferry-XXXXXX", runtime && *runtime ? runtime : "/tmp");
    if (!mkdtemp(folder.text)) {
        return FAIL(KVF_IO_ERROR, "cannot make %s for the store's socket (%s): give a --socket",
                    folder.text, error_text(errno));
    }
    struct path socket = path_format("%s/store.sock", folder.text);
    options->engine.socket_path = socket.text;
    kvf_status status = run_engine(options);
    options->engine.socket_path = NULL;
    remove_tree(folder.text);
    return status;
}

static kvf_status open_text(const struct serve_options *options, struct tokenizer **tokenizer,
                            struct chat_template **chat)
{
    if (options->no_tokenizer) {
        return KVF_OK;
    }
    TRY(tokenizer_open(options->engine.folder, tokenizer));
    kvf_status status = chat_template_open(options->engine.folder, options->chat_template, chat);
    if (status == KVF_MISS && !options->chat_template) {
        LOG_INFO("the model has no chat template, so it serves completions only");
        return KVF_OK;
    }
    return status;
}

static kvf_status serve(struct serve_options *options, struct path *folder)
{
    prepare_to_serve();
    TRY(hub_resolve(options->model, options->revision, engine_check_folder, folder));
    TRY(engine_check_folder(folder->text));
    options->engine.folder = folder->text;
    struct tokenizer *tokenizer = NULL;
    struct chat_template *chat = NULL;
    kvf_status status = open_text(options, &tokenizer, &chat);
    options->api.tokenizer = tokenizer;
    options->api.chat = chat;
    status = status == KVF_OK ? run_with_socket(options) : status;
    chat_template_close(chat);
    tokenizer_close(tokenizer);
    return status;
}

static kvf_status run_serve(const char *const *arguments)
{
    struct serve_options options;
    struct path folder;
    kvf_status status = serve_options_read(arguments, &options);
    status = status == KVF_OK ? serve(&options, &folder) : status;
    buffer_free(&options.store_words);
    return status;
}

const struct command serve_command = {
    "serve",
    "--model DIR|HUB_ID [FLAGS]",
    "Serve a model over the OpenAI API, with the tiers behind it",
    serve_flags,
    "The embedded store takes the flags of `kvferry store`, such as --ram, --disk and\n"
    "--disk-size. Engines that are given the same --socket share it.\n",
    run_serve,
};
