"""Answers a question on a document twice: cold, and then in a new process from the disk tier."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import kvferry
from kvferry._timing import FirstTokenTimer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the name of the harbour master's cat?"
FACT = "The harbour master has a cat. The name of the cat is Marmalade."
LOG_DAYS = 60


def document() -> str:
    """The log of an imaginary ferry, with one fact to find."""
    pick = random.Random(0).choice
    ports = ["Alder Quay", "Brine Point", "Cobble Bay", "Dunlin Island", "Eel Sound", "Fern Head"]
    cargoes = ["apples", "timber", "wool", "flour", "slate", "lamp oil", "rope", "cheese"]
    skies = ["clear", "foggy", "windy", "wet", "calm", "cold"]
    notes = [
        "The crew scrubbed the deck",
        "The engineer greased the winch",
        "The cook made barley soup",
        "The mate repainted the rail",
        "Seals followed the boat",
    ]
    entries = [
        f"Day {day}. The morning was {pick(skies)}. The ferry sailed to {pick(ports)} with "
        f"{pick(range(10, 90))} passengers and a load of {pick(cargoes)}. {pick(notes)}, and "
        f"the crossing took {pick(range(25, 70))} minutes."
        for day in range(1, LOG_DAYS + 1)
    ]
    entries.insert(LOG_DAYS * 9 // 10, FACT)
    return "\n".join(["The log of the island ferry", *entries])


@dataclass(frozen=True)
class Answer:
    text: str
    setting: str
    first_token_ms: float
    prompt_tokens: int
    restored_tokens: int
    disk_tokens: int


def answer(model_name: str, folder: Path) -> Answer:
    """Loads the model, hosts a store on `folder`, and answers the question."""
    import torch
    import transformers

    from kvferry.transformers import PromptCache

    transformers.logging.disable_progress_bar()
    # Most CPUs have no fast bfloat16 arithmetic.
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(device)
    messages = [{"role": "user", "content": f"{document()}\n\nQuestion: {QUESTION}"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    ids = inputs["input_ids"]
    # Keeps the loading of kernels out of both timings.
    model.generate(ids[:, :16], attention_mask=torch.ones_like(ids[:, :16]), max_new_tokens=2)

    with kvferry.Client(
        folder / "store.sock", embed=True, ram="512MiB", disk=folder / "disk", disk_size="512MiB"
    ) as client:
        prompts = PromptCache(model, client)
        client.wait_ready()
        held = client.lookup(kvferry.Prompt(prompts.namespace, ids[0]), spare_tokens=1)
        timer = FirstTokenTimer()
        output = prompts.generate(**inputs, max_new_tokens=32, do_sample=False, streamer=timer)
        client.flush()
    return Answer(
        text=tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True).strip(),
        setting=f"{device}, {dtype}",
        first_token_ms=timer.first_token_ms,
        prompt_tokens=ids.shape[1],
        restored_tokens=prompts.restored_tokens,
        disk_tokens=held.tokens - held.ram_tokens,
    )


def _answer_in_new_process(title: str, model_name: str, folder: Path) -> Answer:
    print(f"\n{title}", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(answer, model_name, folder).result()
    print(
        f"  tokens restored      {result.restored_tokens} of {result.prompt_tokens}"
        f" ({result.disk_tokens} from disk)\n"
        f"  time to first token  {result.first_token_ms:.0f} ms ({result.setting})\n"
        f"  answer               {result.text}"
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvferry.demo", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a chat model's hub id or folder")
    model_name = parser.parse_args().model
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        sys.exit("the demo needs torch and transformers: install kvferry[transformers]")

    print(f"{model_name} reads a ferry's log.\nQuestion: {QUESTION}")
    try:
        with tempfile.TemporaryDirectory(prefix="kvferry-demo-") as folder:
            cold = _answer_in_new_process("Cold", model_name, Path(folder))
            warm = _answer_in_new_process("In a new process", model_name, Path(folder))
    except (kvferry.Error, OSError) as error:
        sys.exit(f"the demo failed: {error}")
    if not warm.restored_tokens:
        sys.exit("the demo failed: the second process restored nothing")
    print(f"\nThe first token came {cold.first_token_ms / warm.first_token_ms:.1f} times sooner.")


if __name__ == "__main__":
    main()
