#include "base/module.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "base/status.h"

// Found when we are loaded: the loader's path may be relative to a directory that the host leaves.
static struct path own_directory;

__attribute__((constructor)) static void find_own_directory(void)
{
    Dl_info info;
    struct link_map *map = NULL;
    bool in_library =
        dladdr1(&own_directory, &info, (void **)&map, RTLD_DL_LINKMAP) && map->l_name[0] != '\0';
    struct path file;
    if (realpath(in_library ? map->l_name : "/proc/self/exe", file.text)) {
        own_directory = path_parent(file.text);
    }
}

kvf_status module_load(const char *name, const void **table)
{
    struct path path = path_format("%s/libkvferry_%s.so", own_directory.text, name);
    if (access(path.text, F_OK) != 0) {
        return FAIL(KVF_UNSUPPORTED, "this build has no %s", path.text);
    }
    void *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return FAIL(KVF_UNSUPPORTED, "cannot load %s: %s", path.text, dlerror());
    }
    const struct module_header *header = dlsym(library, "kvferry_module");
    if (!header || strcmp(header->version, KVF_VERSION) != 0) {
        dlclose(library);
        return FAIL(KVF_UNSUPPORTED, "%s is not from kvferry %s", path.text, KVF_VERSION);
    }
    *table = header;
    return KVF_OK;
}
