"""The demo, the benchmarks, and transformers with a real model."""

import json
import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import kvferry
from kvferry import (
    bench_caches,
    bench_compression,
    bench_perplexity,
    bench_scale,
    bench_serve,
    bench_transformers,
)
from kvferry.transformers import PromptCache
from models import generate_counting
from serving import save_chat_model
from support import DEADLINE_S, run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def measure(monkeypatch, capfd):
    """Runs a benchmark's module in this process, and returns the JSON that it prints."""

    def run_module(module, *arguments):
        monkeypatch.setattr("sys.argv", ["bench", *map(str, arguments)])
        module.main()
        return json.loads(capfd.readouterr().out)

    return run_module


@pytest.fixture
def plot(monkeypatch, folder):
    """Draws a report, and returns the texts in the picture."""

    def draw(report, *flags):
        (folder / "report").write_text(json.dumps(report))
        arguments = [folder / "report", folder / "plot.svg", *flags]
        monkeypatch.setattr("sys.argv", ["plot", *map(str, arguments)])
        runpy.run_path(str(ROOT / "tools/bench/plot.py"), run_name="__main__")
        return re.findall(r">([^<]+)</text>", (folder / "plot.svg").read_text())

    return draw


def test_a_plot_has_the_chosen_figures_and_their_ratios(folder, plot, capsys):
    flags = ["--size", "64MiB", "--runs", 1, "--json", "--dir", folder]
    report = json.loads(run("bench", "host", *flags).stdout)
    store, load = report["figures"]
    texts = plot(report, "--only", "load")
    assert load["name"] in texts
    assert store["name"] not in texts
    assert f" {load['value'] / load['baseline']:.2f} of {load['baseline_name']}" in texts
    with pytest.raises(SystemExit, match="1"):
        plot(report, "--only", "GPU")
    assert "no such figure" in capsys.readouterr().err


def test_smollm2_answers_alike_cold_and_from_disk(smollm2, folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32")
    days = [f"Day {day}. The ferry sailed at {day + 3} past ten." for day in range(18)]
    lines = [*days, "The name of the cat is Marmalade.", "", "Question: What is the cat's name?"]
    messages = [{"role": "user", "content": "\n".join(lines)}]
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


def test_the_benchmark_restores_the_whole_prompt(measure):
    result = measure(bench_transformers, "--shape", "small", "--tokens", 300, "--runs", 1, "--json")
    assert (result["bit_identical"], result["restored_tokens"]) == (True, 299)


def test_real_kv_shrinks_and_serves_the_other_benchmarks(smollm2, folder, measure):
    text, saved = ROOT / "LICENSE", folder / "kv"
    arguments = [smollm2, text, "--tokens", 512, "--ram-mib", 128, "--save", saved]
    assert measure(bench_compression, *arguments)["ratio"] > 1.25

    bench = ["bench", "host", "--size", "64MiB", "--runs", 1, "--json", "--dir", folder]
    assert len(json.loads(run(*bench, "--kv", saved).stdout)["figures"]) == 2
    assert "is not what" in run(*bench, "--kv", text, status=2).stderr


def run_demo(name):
    settings = {"KVFERRY_COMMAND": str(kvferry.command_path()), "KVFERRY_DEMO_DAYS": "8"}
    done = subprocess.run(
        [ROOT / f"tools/demo/{name}.sh"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=5 * DEADLINE_S,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_answers_from_disk(smollm2):
    assert len(re.findall(r"answer .*Marmalade", run_demo("disk"))) == 2


def test_the_cluster_demo_hands_over_only_the_new_documents(smollm2):
    output = run_demo("cluster")
    counts = re.findall(r"from the other node +(\d+) of (\d+)", output)
    assert [int(moved) > 256 for moved, _ in counts] == [True, False, False, True]
    assert int(counts[0][0]) == int(counts[0][1]) - 1
    assert len(re.findall(r"answer .*Marmalade", output)) >= 2


def test_the_serving_benchmark_hits_only_where_there_is_a_store(measure, plot):
    result = measure(bench_serve, "--shape", "small", "--shrink", 32, "--runs", 1, "--json")
    assert result["ram_hit"]["ram_tokens"] == result["ram_hit"]["prompt_tokens"] - 1
    assert result["overlap"]["cached_tokens"] >= 1024 - 16
    assert result["slow_disk"]["hit_ms"] > 0
    later = result["multi_turn"]["later_turns"]
    assert later["cached_share"] > 0.9 > later["cached_share_without"]
    assert result["no_reuse"]["cached_share"] == 0
    assert result["handoff"]["peer_tokens"] == result["handoff"]["prompt_tokens"] - 1
    assert f" {later['ratio']:.2f} of no store" in plot(result)


def test_the_benchmark_of_caches_streams_slides_and_shrinks(measure):
    if torch.cuda.is_available():
        pytest.skip("on a GPU it runs models of their real size")
    result = measure(bench_caches, "--shrink", 64, "--runs", 1, "--json")
    long = result["long"]
    assert long["compression_on"]["stored_share"] < long["compression_off"]["stored_share"]
    assert result["windows"]["loaded"] > 0.9
    assert result["fp8"]["llama"]["gain"] > result["fp8"]["mla"]["gain"] > 1.5


def test_the_engines_perplexity_is_that_of_transformers(folder, measure):
    text = "The ferry sails at ten, and is back by noon."
    ids = torch.tensor([save_chat_model(folder)(text).input_ids])
    (folder / "text").write_text(text)
    result = measure(bench_perplexity, folder, folder / "text", "--json")
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
    assert result["auto"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert result["ratio"] != 1


def test_the_benchmark_of_scale_runs_each_job_at_two_sizes(measure):
    result = measure(bench_scale, "--shrink", 128, "--runs", 1, "--json")
    assert tuple(result) == bench_scale.SUITES
    for job in result.values():
        assert job["tenfold"]["size"] == 10 * job["usual"]["size"]
        assert job["tenfold"]["seconds"] > 0
