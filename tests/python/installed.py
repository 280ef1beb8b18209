"""The main job, done by an installed `kvferry` outside the checkout. It needs no torch."""

import json
import os
import re
import subprocess
import urllib.request

TINY_MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "vocab_size": 64,
}
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("KVFERRY_", "PYTHONPATH", "LD_LIBRARY_PATH"))
}


def call(*words, cwd, **environment):
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=CLEAN | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def answer_once(command, folder):
    """It listens for peers too, so that a module must be found."""
    flags = "--model . --seeded-weights --no-tokenizer --device cpu --port 0 --always-load"
    flags += " --ram 8M --disk disk --disk-size 8M --listen 127.0.0.1:0 --net-devices lo"
    body = {"prompt": list(range(60)) * 5, "temperature": 0, "return_token_ids": True}
    with subprocess.Popen(
        [command, "serve", *flags.split()], cwd=folder, env=CLEAN, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            while not (found := re.search(r"on (http://\S+)\n", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{found[1]}/v1/completions", json.dumps(body).encode(), 60) as reply:
                return json.load(reply)
        finally:
            server.terminate()


def assert_serves_from_disk_after_a_restart(command, folder):
    (folder / "config.json").write_text(json.dumps(TINY_MODEL))
    cold, warm = answer_once(command, folder), answer_once(command, folder)
    hits = [each["usage"]["prompt_tokens_details"]["disk_tokens"] for each in (cold, warm)]
    assert hits == [0, 299]
    assert warm["choices"] == cold["choices"]
