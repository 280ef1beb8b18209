"""Measures what fp8 KV does to a model's perplexity, as `kvferry serve` computes it."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

import transformers

from kvferry._servers import Server, running
from kvferry._suites import show

FORCING_BIAS = 100


def score(server: Server, ids: list[int]) -> list[float]:
    """Each next token is forced, and its log-probability is the model's own all the same."""
    scores = []
    for end in range(1, len(ids)):
        forcing = {"logit_bias": {ids[end]: FORCING_BIAS}, "return_token_ids": True}
        choice = server.complete(ids[:end], 1, logprobs=0, **forcing)[1]["choices"][0]
        if choice["token_ids"] != [ids[end]]:
            raise OSError(f"token {end} could not be forced")
        scores.append(choice["logprobs"]["token_logprobs"][0])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvferry.bench_perplexity", description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("texts", nargs="+", type=Path, help="files of prose or code")
    parser.add_argument("--tokens", type=int, default=2048, help="of each file (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    flags = ["--served-model-name", "seeded", "--no-store", "--no-tokenizer", "--block-size", "1"]
    figures = {}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        cut = {"truncation": True, "max_length": options.tokens}
        texts = [tokenizer(file.read_text(), **cut).input_ids for file in options.texts]
        for kv_dtype in ("auto", "fp8"):
            with running(
                ["serve", "--model", options.model, "--kv-dtype", kv_dtype, *flags]
            ) as server:
                scores = [each for ids in texts for each in score(server, ids)]
            figures[kv_dtype] = math.exp(-statistics.mean(scores))
    except (OSError, ValueError) as error:
        sys.exit(f"the benchmark failed: {error}")
    figures |= {"tokens": len(scores), "ratio": figures["fp8"] / figures["auto"]}
    if options.json:
        print(json.dumps(figures))
    else:
        show(figures)


if __name__ == "__main__":
    main()
