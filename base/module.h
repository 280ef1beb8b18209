// Parts that are loaded at run time, so that one build runs with or without their libraries.
#ifndef KVFERRY_BASE_MODULE_H
#define KVFERRY_BASE_MODULE_H

#include "kvferry.h"

// The first member of every module's table of functions.
struct module_header {
    const char *version; // KVF_VERSION: a module serves only the build that it came from
};

// Loads libkvferry_<name>.so from beside this code, for good, and finds its table.
kvf_status module_load(const char *name, const void **table);

// How a module declares its table.
#ifdef __cplusplus
#define MODULE_TABLE(type) extern "C" KVF_API const type kvferry_module
#else
#define MODULE_TABLE(type) KVF_API const type kvferry_module
#endif

#endif
