"""The `kvferry` command, run as a user would run it."""

import http.client
import json
import math
import os
import re
import socket
import subprocess
from contextlib import closing, contextmanager

import pytest
import torch

import kvferry
from support import DEADLINE_S, eventually, make_namespace, plain_layers, run


@pytest.fixture(autouse=True)
def no_inherited_flags(monkeypatch):
    for name in list(os.environ):
        if name.startswith("KVFERRY_") and name != "KVFERRY_LIBRARY":
            monkeypatch.delenv(name)


def store_words(socket_path, disk):
    return ["store", "--socket", socket_path, "--ram", "16M", "--disk", disk, "--disk-size", "16M"]


@contextmanager
def serving(folder, *flags):
    """Runs a store on `folder`'s sock and disk, and yields a client and the log so far."""
    log = folder / "log"
    command = [kvferry.command_path(), *store_words(folder / "sock", folder / "disk"), *flags]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            eventually(lambda: "serving" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            with kvferry.Client(folder / "sock", require_store=True) as client:
                yield client, log.read_text()
            process.terminate()
            assert process.wait(DEADLINE_S) == 0
        finally:
            process.kill()


def put(client, space, layers=None, **identity):
    """Stores two chunks."""
    prompt = kvferry.Prompt(space, range(64), **identity)
    with kvferry.Pages(client, space, layers or plain_layers()) as pages:
        pages.store(prompt, range(4), wait_for_room=True).wait()
    return prompt


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("stir", 2, "there is no command 'stir'"),
        ("store", 2, "no socket is named"),
        ("store --socket s --disk_size 1G", 2, "--disk_size: did you mean --disk-size?"),
        ("store --socket s --ram plenty", 2, "--ram: 'plenty'"),
        ("store --socket s --ram 8", 2, "did you leave out the unit?"),
        ("store --socket s --ram", 2, "--ram needs a value"),
        ("store --socket s --disk d", 2, "--disk needs a --disk-size"),
        ("store --socket file --ram 1M", 2, "file exists and is not a socket"),
        (f"store --socket {'s' * 200}", 2, "has 200 bytes"),
        ("store --socket absent/s --ram 1M", 1, "absent: No such file or directory"),
        ("store --socket s --ram 1M --disk file/d --disk-size 8M", 1, "Not a directory"),
        ("store --socket s --ram 1M --metrics 127.0.0.1:port", 2, "--metrics: "),
        ("stat --socket absent.sock", 1, "absent.sock"),
        ("purge --socket s", 2, "say what to purge"),
        ("purge --socket s --all --model m", 2, "just one of"),
        ("purge --socket s --modle m", 2, "did you mean --model?"),
        ("purge --socket s --namespace abc", 2, "at least 6 digits"),
        ("purge --socket s --tenant a --tenant b", 2, "--tenant may be given only once"),
        ("check", 2, "name a directory"),
        ("check absent", 1, "absent: No such file or directory"),
        ("bench sprint", 2, "there is no suite 'sprint'"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_wrong_command_line_names_the_cause(folder, monkeypatch, line, status, cause):
    monkeypatch.chdir(folder)
    (folder / "file").write_text("mine")
    done = run(*line.split(), status=status)
    assert cause in done.stderr
    assert done.stdout == ""
    assert (folder / "file").read_text() == "mine"


def test_a_second_store_is_refused_the_socket_and_the_directory(store, client, folder):
    prompt = put(client, make_namespace())
    done = run(*store_words(store.socket, folder / "other"), status=1)
    assert f"another store is serving {store.socket}" in done.stderr
    done = run(*store_words(folder / "other.sock", store.disk), status=1)
    assert f"{store.disk} is in use by another store" in done.stderr
    with kvferry.Client(store.socket, require_store=True) as newcomer:
        assert newcomer.lookup(prompt).tokens == 64


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "dgram"])
def test_another_programs_socket_is_replaced_only_once_it_is_dead(folder, kind):
    path = folder / "sock"
    with socket.socket(socket.AF_UNIX, kind) as other:
        other.bind(str(path))
        if kind == socket.SOCK_STREAM:
            other.listen()
        inode = path.stat().st_ino
        done = run(*store_words(path, folder / "disk"), status=1)
        assert f"another program is listening on {path}" in done.stderr
        assert path.stat().st_ino == inode
        assert not (folder / "disk").exists()
    with serving(folder) as (client, _):
        assert client.connected


def test_an_unknown_format_is_left_alone_unless_it_is_discarded(folder):
    disk = folder / "disk"
    with serving(folder) as (client, _):
        prompt = put(client, make_namespace())
    current = (disk / "FORMAT").read_text()
    (disk / "FORMAT").write_text("kvferry disk format 999\n")
    before = contents(disk)

    refusal = run(*store_words(folder / "sock", disk), status=1).stderr
    assert "format 999" in refusal
    assert "--discard-unknown-format" in refusal
    assert "format 999" in run("check", disk, "--repair", status=1).stderr
    assert contents(disk) == before

    with serving(folder, "--discard-unknown-format") as (client, _):
        assert client.lookup(prompt).status is kvferry.Status.MISS
        assert client.stat()["used_bytes"]["disk"] == 0
    assert (disk / "FORMAT").read_text() == current


def get(log, path):
    port = int(re.search(r"metrics are on port (\d+)", log)[1])
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_S)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def scrape(log):
    """Prometheus's text format, as {(name without "kvferry_", *label values): value}."""
    status, text = get(log, "/metrics")
    assert status == 200
    label = r'\w+="((?:[^"\\]|\\.)*)"'
    samples, declared = {}, []
    for line in text.splitlines():
        if match := re.fullmatch(r"# TYPE kvferry_(\w+) (counter|gauge|histogram)", line):
            suffixes = ["_bucket", "_sum", "_count"] if match[2] == "histogram" else [""]
            declared = [match[1] + suffix for suffix in suffixes]
        elif not line.startswith("# HELP "):
            match = re.fullmatch(rf"kvferry_(\w+)(?:\{{{label}(?:,{label})?\}})? (\S+)", line)
            assert match, line
            *key, value = (group for group in match.groups() if group is not None)
            assert key[0] in declared
            assert tuple(key) not in samples
            samples[tuple(key)] = float(value)
    return samples


def by_label(samples, name):
    return {key[1]: value for key, value in samples.items() if key[0] == name and value}


def test_metrics_count_real_traffic(folder):
    space = make_namespace()
    with serving(folder) as (client, _):
        old = put(client, space)
    with serving(folder, "--metrics", "127.0.0.1:0") as (client, log):
        assert get(log, "/health")[0] == 200
        assert get(log, "/other")[0] == 404
        assert by_label(scrape(log), "hits_total") == {}

        new = put(client, space, salt="new")
        client.flush()
        pages = kvferry.Pages(client, space, plain_layers())
        for prompt in (old, old, new):  # from disk, and then twice from RAM
            assert client.lookup(prompt).tokens == 64
            pages.load(prompt, range(4)).wait()
        assert not client.lookup(kvferry.Prompt(space, range(64), salt="absent"))
        partial = kvferry.Prompt(space, range(64), salt="one layer")
        kvferry.Pages(client, space, plain_layers()[:1]).store(partial, range(4)).wait()
        assert not client.lookup(partial)
        eventually(lambda: scrape(log)["duration_seconds_count", "store"] == 2)
        samples = scrape(log)

    assert by_label(samples, "hits_total") == {"ram": 4, "disk": 2}
    assert by_label(samples, "hit_tokens_total") == {"ram": 128, "disk": 64}
    assert by_label(samples, "misses_total") == {"absent": 1, "incomplete": 1}
    assert samples["lookup_tokens_total",] == 5 * 64
    assert samples["matched_tokens_total",] == 3 * 64
    assert by_label(samples, "drive_up") == {str(folder / "disk"): 1}

    counts = by_label(samples, "duration_seconds_count")
    assert (counts["lookup"], counts["load"]) == (5, 3)
    assert counts.keys() >= {"fetch_ram", "fetch_disk", "disk_read", "disk_write", "commit"}
    for operation, count in counts.items():
        bucket = ("duration_seconds_bucket", operation)
        buckets = sorted((float(key[2]), n) for key, n in samples.items() if key[:2] == bucket)
        assert [n for _, n in buckets] == sorted(n for _, n in buckets)
        assert buckets[-1] == (math.inf, count)
        assert samples["duration_seconds_sum", operation] > 0


def test_stat_shows_how_namespaces_of_one_model_differ(store, client):
    name = "team/model\x1b[2J\nforged"
    for theta, dtype in [(10000, torch.bfloat16), (500000, torch.float16)]:
        config = {"model_type": "test", "rope_theta": theta}
        layers = [[part.to(dtype) for part in layer] for layer in plain_layers()]
        put(client, make_namespace(name=name, config=config, dtype=dtype), layers)

    text = run("stat", "--socket", store.socket).stdout
    differences = re.findall(r"^ +(\S+): (.*) -> (.*)$", text, re.MULTILINE)
    assert {key: set(map(json.loads, values)) for key, *values in differences} == {
        "config.rope_theta": {10000, 500000},
        "dtype": {"bfloat16", "float16"},
    }
    assert len(re.findall(r"team/model.+\[2J.+forged", text)) == 2
    assert "\x1b" not in text

    spaces = json.loads(run("stat", "--json", KVFERRY_SOCKET=str(store.socket)).stdout)[
        "namespaces"
    ]
    assert [(space["description"]["name"], space["chunks"]) for space in spaces] == [(name, 2)] * 2


@pytest.mark.parametrize(
    ("line", "variables", "gone"),
    [
        ("--all", {}, "plain tenant salt both variant other"),
        ("--model small", {}, "plain tenant salt both variant"),
        ("--namespace {id}", {}, "variant"),
        ("--namespace {id:.8}", {}, "variant"),
        ("--tenant a", {}, "tenant both"),
        ("--salt s", {}, "salt"),
        ("--tenant a --salt s", {}, "both"),
        ("--tenant a", {"KVFERRY_SALT": "s"}, "tenant both"),
        ("", {"KVFERRY_PURGE_MODEL": "large"}, "other"),
    ],
)
def test_purge_removes_what_is_selected_and_no_more(store, client, line, variables, gone):
    small = make_namespace(name="small")
    variant = make_namespace(name="small", config={"model_type": "test", "rope_theta": 5})
    prompts = {
        "plain": put(client, small),
        "tenant": put(client, small, tenant="a"),
        "salt": put(client, small, salt="s"),
        "both": put(client, small, tenant="a", salt="s"),
        "variant": put(client, variant),
        "other": put(client, make_namespace(name="large", fingerprint=b"L" * 32), tenant="b"),
    }
    selectors = line.format(id=variant.id.hex()).split()
    done = run("purge", "--socket", store.socket, *selectors, **variables)
    assert done.stdout == f"purged {2 * len(gone.split())} chunks\n"
    assert [name for name, prompt in prompts.items() if not client.lookup(prompt)] == gone.split()


def test_purge_takes_no_selector_from_another_commands_variables(store, client):
    space = make_namespace(name="small")
    prompt = put(client, space, tenant="a")
    stray = {"MODEL": "small", "TENANT": "a", "ALL": "1", "NAMESPACE": space.id.hex()}
    described = run("purge", "--help").stdout
    for name, value in stray.items():
        done = run("purge", "--socket", store.socket, status=2, **{f"KVFERRY_{name}": value})
        assert "say what to purge" in done.stderr
        assert re.search(rf"--{name.lower()} +KVFERRY_PURGE_{name}\n", described)
    assert "'large'" in run("purge", "--socket", store.socket, "--model=large", status=1).stderr
    assert client.lookup(prompt).tokens == 64


def test_check_finds_a_flipped_bit_and_repair_removes_its_chunk(store):
    space, layers = make_namespace(), plain_layers()
    with kvferry.Client(store.socket, require_store=True) as client:
        damaged, sound = put(client, space, layers), put(client, space, salt="sound")
    assert "in use by another store" in run("check", store.disk, status=1).stderr
    store.stop()
    assert re.search(r": 4 records, .*; 0 damaged\n", run("check", store.disk).stdout)

    values = layers[1][0][3, 5, 2].view(torch.int16).tolist()  # of the second chunk
    store.damage(bytes(value >> 8 & 0x80 | value & 0x7F for value in values))  # as they are coded
    before = contents(store.disk)
    done = run("check", store.disk, status=1)
    assert "; 1 damaged\n" in done.stdout
    assert f"{store.disk}: 100%" in done.stderr
    assert "--repair" in done.stderr
    assert contents(store.disk) == before

    assert "; 1 damaged and removed\n" in run("check", "--disk", store.disk, "--repair").stdout
    assert re.search(r": 3 records, .*; 0 damaged\n", run("check", store.disk).stdout)
    store.start()
    with kvferry.Client(store.socket, require_store=True) as client:
        assert [client.lookup(prompt).tokens for prompt in (damaged, sound)] == [32, 64]


def test_doctor_tries_the_store_and_the_disk(store, folder):
    text = run("doctor", "--socket", store.socket, "--disk", folder / "new").stdout
    assert re.search(rf"^ok +store +.* answers at {store.socket}$", text, re.MULTILINE)
    assert re.search(rf"^(ok|note) +disk +{folder}/new: .* free", text, re.MULTILINE)
    assert not (folder / "new").exists()

    done = run("doctor", "--json", "--socket", folder / "absent.sock", status=1)
    findings = json.loads(done.stdout)
    assert {finding["topic"] for finding in findings} >= {"processor", "memory", "io_uring"}
    assert all((finding["verdict"] == "ok") == (not finding["remedy"]) for finding in findings)
    [fault] = [finding for finding in findings if finding["verdict"] == "fault"]
    assert fault["topic"] == "store"
    assert "absent.sock" in fault["finding"]


@pytest.mark.parametrize("line", ["--help", "--version", "bench lookup --runs 1 --dir ."])
def test_output_that_cannot_be_written_is_a_failure(folder, line):
    command = [kvferry.command_path(), *line.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            command, cwd=folder, stdout=full, stderr=subprocess.PIPE, timeout=DEADLINE_S
        )
    assert (done.returncode, done.stderr) == (1, b"kvferry: cannot write the output\n")


@pytest.mark.parametrize("suite", ["lookup", "host", "disk", "index", "layouts", "peers"])
def test_bench_gives_well_formed_figures_and_leaves_nothing_behind(folder, suite):
    real_store = {"KVFERRY_DISK": str(folder / "real"), "KVFERRY_DISK_SIZE": "16M"}
    flags = ["--size", "64MiB", "--runs", "1", "--chunks", "1000", "--json", "--dir", folder]
    report = json.loads(run("bench", suite, *flags, **real_store).stdout)
    assert report["version"] == kvferry.library_version()
    figures = report["figures"]
    assert len({figure["name"] for figure in figures}) == len(figures) > 0
    for figure in figures:
        assert figure["unit"] or figure["name"].startswith("most requests")
        assert 0 <= figure["value"] < math.inf
        if "baseline" in figure:
            assert figure["ratio"] == pytest.approx(figure["value"] / figure["baseline"], rel=1e-3)
        assert ("met" in figure) == ("at_least" in figure or "at_most" in figure)
    assert list(folder.iterdir()) == []
