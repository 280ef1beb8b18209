// What config.json says of latent attention and of experts, in the words of DeepSeek's models.
#ifndef KVFERRY_ENGINE_CHECKPOINT_DEEPSEEK_H
#define KVFERRY_ENGINE_CHECKPOINT_DEEPSEEK_H

#include "engine/checkpoint/config.h"
#include "engine/checkpoint/family.h"

// Sets `latent` and the sizes of heads.
kvf_status deepseek_read_latents(const json_t *json, struct config *config);

// Sets `experts`, once the count of layers is known.
kvf_status deepseek_read_experts(const json_t *json, enum router router, struct config *config);

#endif
