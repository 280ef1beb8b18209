"""Prompts given as embeddings, which vLLM's standalone CPU runner lacks."""

from vllm.v1.worker.cpu.model_states.default import DefaultModelState


class PromptEmbedsState(DefaultModelState):
    def __init__(self, runner):
        if type(runner.model_state) is not DefaultModelState or runner.supports_mm_inputs:
            raise NotImplementedError("Prompt embeddings need a text model with only attention")
        super().__init__(runner.vllm_config, runner.model, None, runner.device)
        self._embeds = {}  # By the request's row in the runner, which a later request takes over.

    def add_request(self, req_index, new_req_data):
        if new_req_data.prompt_is_token_ids is not None:
            raise NotImplementedError("A prompt must be all embeddings or all tokens")
        super().add_request(req_index, new_req_data)
        self._embeds[req_index] = new_req_data.prompt_embeds

    def prepare_inputs_embeds(self, scheduled_encoder_inputs, input_batch, req_states):
        inputs = self.model.embed_input_ids(input_batch.input_ids)
        for request, row in enumerate(input_batch.idx_mapping_np):
            if self._embeds[row] is not None:
                start, end = input_batch.query_start_loc_np[request : request + 2]
                given = self._embeds[row][input_batch.num_computed_tokens_np[request] :]
                inputs[start:end][: len(given)] = given[: end - start]
        return inputs
