// The part of a model's config that is identity, in one spelling for every engine.
//
// Keys are dropped only if they are known not to affect KV. An unknown key can thus cost a hit,
// but never give a wrong one.
#ifndef KVFERRY_CONNECTORS_IDENTITY_MODEL_CONFIG_H
#define KVFERRY_CONNECTORS_IDENTITY_MODEL_CONFIG_H

#include <jansson.h>

#include "base/digest.h"

// `text` may be NULL, for an empty config. The caller owns `*config`. The dtype of the arithmetic
// is kept only beside fp8 KV: any other KV has that dtype itself.
kvf_status model_config_read(const char *text, bool has_fp8_kv, json_t **config);

// Hashes the values themselves: how jansson prints a number differs between its versions.
void model_config_hash(const json_t *config, struct hasher *hasher);

#endif
