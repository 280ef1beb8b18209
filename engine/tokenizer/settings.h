// What transformers 5 lays over tokenizer.json from the result of read_tokenizer_config.
//
// Like it, we take BOS and EOS from the post-processor alone, and pass over add_bos_token,
// add_eos_token, truncation and padding.
#ifndef KVFERRY_ENGINE_TOKENIZER_SETTINGS_H
#define KVFERRY_ENGINE_TOKENIZER_SETTINGS_H

#include "engine/tokenizer/added.h"

// Rewrites the root of tokenizer.json where `legacy` and `add_prefix_space` govern spaces.
kvf_status settings_apply_spacing(const json_t *settings, const char *folder, json_t *root);

// Adds the tokens of added_tokens_decoder, and the special tokens that are named but still absent.
kvf_status settings_add_tokens(json_t *settings, const struct vocabulary *vocabulary,
                               struct added_tokens *added);

#endif
