// probe_hub MODEL [REVISION]: prints the folder that hub_resolve finds.
#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"
#include "engine/checkpoint/hub.h"
#include "engine/checkpoint/json_file.h"

static kvf_status require_model_type(const char *folder)
{
    json_t *config = NULL;
    TRY(json_file_read(folder, "config.json", &config));
    bool has_type = json_object_get(config, "model_type") != NULL;
    json_decref(config);
    return has_type ? KVF_OK : FAIL(KVF_UNSUPPORTED, "config.json has no model_type");
}

int main(int count, char **words)
{
    if (count < 2) {
        fprintf(stderr, "usage: probe_hub MODEL [REVISION]\n");
        return EXIT_FAILURE;
    }
    struct path folder;
    kvf_status status = hub_resolve(words[1], words[2], require_model_type, &folder);
    if (status != KVF_OK) {
        fprintf(stderr, "%s: %s\n", kvf_status_name(status), kvf_last_error());
        return EXIT_FAILURE;
    }
    printf("%s\n", folder.text);
    return EXIT_SUCCESS;
}
