// Finds a checkpoint's chat templates and special tokens where transformers finds them.
#ifndef KVFERRY_ENGINE_TEMPLATE_SOURCES_H
#define KVFERRY_ENGINE_TEMPLATE_SOURCES_H

#include <jansson.h>

#include "base/buffer.h"
#include "base/files.h"

struct template_source {
    struct path origin; // for messages; "" if there is no such template
    struct buffer text;
};

struct template_sources {
    struct template_source usual;
    struct template_source tool_use; // for requests with tools
    json_t *special_tokens;          // an object of strings
};

// `sources` starts as {0}. Free it whatever is returned. KVF_MISS says that there is no template.
kvf_status template_sources_read(const char *folder, const char *override_path,
                                 struct template_sources *sources);
void template_sources_free(struct template_sources *sources);

#endif
