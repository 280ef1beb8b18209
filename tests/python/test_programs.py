"""The benchmark, and the demo's real model."""

import json

import transformers

import kvferry
from kvferry import bench_transformers, demo
from kvferry.transformers import PromptCache
from models import generate_counting


def test_smollm2_answers_alike_cold_and_from_disk(smollm2, folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32")
    document = "\n".join(demo.document().splitlines()[-10:])
    messages = [{"role": "user", "content": f"{document}\n\nQuestion: {demo.QUESTION}"}]
    ids = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"].to(device)
    assert ids.shape[1] > kvferry.MAX_CHUNK_TOKENS
    model.to(device)

    options = {"ram": "128MiB", "disk": folder / "disk", "disk_size": "128MiB"}
    outputs, hits = [], []
    for _ in range(2):
        with kvferry.Client(folder / "sock", embed=True, **options) as client:
            output, restored = generate_counting(PromptCache(model, client), ids, max_new_tokens=20)
        outputs.append(tokenizer.decode(output[0, ids.shape[1] :]))
        hits.append(restored)
    assert hits == [0, ids.shape[1] - 1]
    assert outputs[0] == outputs[1]
    assert "Marmalade" in outputs[1]


def test_the_benchmark_restores_the_whole_prompt(monkeypatch, capfd):
    arguments = ["--shape", "small", "--tokens", "300", "--runs", "1", "--json"]
    monkeypatch.setattr("sys.argv", ["bench", *arguments])
    bench_transformers.main()
    result = json.loads(capfd.readouterr().out)
    assert (result["bit_identical"], result["restored_tokens"]) == (True, 299)
