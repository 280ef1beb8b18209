"""Finding and downloading a model, against a mock hub and beside huggingface_hub."""

import json
import os
import pty
import random
import ssl
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import filelock
import huggingface_hub
import pytest

import kvferry
from mock_hub import MODEL, Hub, etag
from support import DEADLINE_S, eventually

PROBE = Path(kvferry.command_path()).with_name("probe_hub")
WEIGHTS = random.Random(0).randbytes(200_000)
HALF = len(WEIGHTS) // 2
WEIGHTS_HASH = etag("model.safetensors", WEIGHTS)
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"eos_token": "</s>"}',
}
NEEDED = SMALL | {"model.safetensors": WEIGHTS}
UNNEEDED = {"README.md": b"#", "pytorch_model.bin": b"pickle", "consolidated.safetensors": b"2"}


def index_of(shards):
    index = {"weight_map": {f"tensor.{i}": name for i, name in enumerate([*shards, *shards])}}
    return {"model.safetensors.index.json": json.dumps(index).encode()}


def sharded(shards):
    return SMALL | shards | index_of(shards)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class User:
    """Someone with an empty home, who knows only the mock hub."""

    def __init__(self, home, hub):
        self.home, self.hub = home, hub
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--team--tiny/blobs"
        self.partial = self.blobs / f"{WEIGHTS_HASH}.incomplete"

    @contextmanager
    def start(self, *words, stderr=subprocess.PIPE, **variables):
        with subprocess.Popen(
            [PROBE, *(words or [MODEL])],
            env={"HOME": self.home, "HF_ENDPOINT": self.hub.url} | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def finish(self, process, status=0):
        output, self.log = process.communicate(timeout=DEADLINE_S)
        assert process.returncode == status, self.log
        assert "Sanitizer" not in (self.log or "")
        return Path(output.strip())

    def resolve(self, *words, **variables):
        with self.start(*words, **variables) as process:
            return self.finish(process)

    def error(self, *words, **variables):
        with self.start(*words, **variables) as process:
            self.finish(process, status=1)
        return self.log.splitlines()[-1]

    def with_library(self, function, *names, **options):
        where = {"cache_dir": self.cache, "endpoint": self.hub.url, "token": False}
        return Path(getattr(huggingface_hub, function)(MODEL, *names, **where, **options))

    def wait_for_half(self):
        eventually(lambda: self.partial.exists() and self.partial.stat().st_size == HALF)


@pytest.fixture
def hub():
    with closing(Hub()) as hub:
        hub.publish(NEEDED | UNNEEDED)
        yield hub


@pytest.fixture
def user(tmp_path, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return User(tmp_path, hub)


def test_a_folder_is_used_as_it_is(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    (user.home / "model.gguf").touch()
    assert user.resolve(MODEL) == Path(MODEL)
    assert "model.gguf is a file: name the folder" in user.error("model.gguf")
    for name in [
        "/absent/model",
        "./absent",
        "~/model",
        "a/b/c",
        "a/../b",
        "a--b",
        "a/",
        "a?b",
        "",
    ]:
        assert f"'{name}' is neither a folder (No such file" in user.error(name)
    assert hub.requests == []
    assert not user.cache.exists()


def test_only_what_the_engine_reads_is_fetched(user, hub):
    files = sharded({"part 1#.safetensors": WEIGHTS, "part-2.safetensors": b"second"})
    files |= {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    hub.publish(files | UNNEEDED)
    assert contents(user.resolve()) == files
    assert len(hub.downloads()) == len(files)
    assert f"downloading the weights of {MODEL} (195.3 KiB)" in user.log
    assert "\x1b" not in user.log


def test_huggingface_hub_uses_what_we_downloaded(user, hub):
    folder = user.resolve()
    assert user.with_library("snapshot_download", local_files_only=True) == folder
    hub.requests.clear()
    assert user.with_library("snapshot_download", allow_patterns=list(NEEDED)) == folder
    assert hub.downloads() == []
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, NEEDED.values())))


def test_we_use_what_huggingface_hub_downloaded(user, hub):
    folder = user.with_library("snapshot_download")
    hub.requests.clear()
    assert user.resolve(MODEL, folder.name) == folder
    assert user.resolve(HF_HUB_OFFLINE="1") == folder
    assert hub.requests == []
    assert user.resolve() == folder
    assert len(hub.requests) == 1


def test_a_snapshot_with_only_some_files_is_completed(user, hub):
    user.with_library("hf_hub_download", "config.json")
    assert "no complete safetensors weights" in user.error(HF_HUB_OFFLINE="1")
    folder = user.with_library("hf_hub_download", "model.safetensors").parent
    hub.refusal = (500, {})
    assert user.resolve() == folder
    assert f"warning: using the cached {MODEL}, which has no generation_config.json" in user.log
    hub.refusal = None
    hub.requests.clear()
    assert contents(user.resolve()) == NEEDED
    assert len(hub.downloads()) == len(NEEDED) - 2


def test_a_missing_shard_is_fetched_again(user, hub):
    files = sharded({"1.safetensors": b"first", "2.safetensors": b"second"})
    hub.publish(files)
    (user.resolve() / "2.safetensors").resolve().unlink()
    assert "unset HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="true")
    assert contents(user.resolve()) == files


def test_a_cached_model_starts_whatever_ails_the_hub(user, hub):
    folder = user.resolve()
    for hub.refusal, hub.is_silent in [((503, {}), 0), ((401, {}), 0), ((200, {}), 0), (None, 1)]:
        hub.requests.clear()
        assert user.resolve(HF_HUB_ETAG_TIMEOUT="1000") == folder
        assert f"using the cached {MODEL}: " in user.log
        eventually(lambda: hub.requests)
        assert len(hub.requests) == 1
    hub.close()
    assert user.resolve() == folder
    assert "check the network, HF_ENDPOINT" in user.error("team/other")


def test_a_branch_is_followed_unless_its_update_fails(user, hub):
    old = user.resolve()
    hub.publish(NEEDED | {"model.safetensors": b"new"})
    hub.faults = ["flip", "flip"]
    assert user.resolve() == old
    assert "does not match its hash" in user.log
    assert user.resolve(HF_HUB_OFFLINE="1") == old

    hub.requests.clear()
    new = user.resolve()
    assert contents(new) == NEEDED | {"model.safetensors": b"new"}
    assert len(hub.downloads()) == 1
    assert user.resolve(HF_HUB_OFFLINE="1") == new
    assert contents(user.resolve(MODEL, old.name)) == NEEDED


def test_a_revision_may_have_slashes(user, hub):
    commit = hub.publish(SMALL | {"model.safetensors": b"proposed"}, "refs/pr/1")
    folder = user.resolve(MODEL, "refs/pr/1")
    assert folder.name == commit
    options = {"revision": "refs/pr/1", "local_files_only": True}
    assert user.with_library("snapshot_download", **options) == folder
    assert "no such branch, tag or commit" in user.error(MODEL, "v9")
    assert "cannot be a branch" in user.error(MODEL, "../../x")


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": ""}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
    ],
)
def test_the_variables_place_the_cache(user, variables, cache):
    assert user.resolve(**variables).parents[2] == user.home / cache


def test_a_wrong_variable_is_named(user, hub):
    assert "HF_HUB_ETAG_TIMEOUT: 'soon'" in user.error(HF_HUB_ETAG_TIMEOUT="soon")
    assert "HF_ENDPOINT must be a URL" in user.error(HF_ENDPOINT="file:///")
    assert "HF_TOKEN does not hold a token" in user.error(HF_TOKEN="secret\r\nX-Forged: 1")
    assert "secret" not in user.log
    assert hub.requests == []
    (user.home / "file").touch()
    assert "Not a directory: set HF_HOME" in user.error(HF_HOME="~/file")


def test_a_proxy_is_used(user, hub):
    with closing(Hub()) as proxy:
        proxy.refusal = (407, {})
        assert "HTTP 407" in user.error(http_proxy=proxy.url)
        assert (len(proxy.requests), hub.requests) == (1, [])
        assert contents(user.resolve(http_proxy=proxy.url, no_proxy="127.0.0.1")) == NEEDED


def test_https_needs_a_trusted_authority_and_is_never_left(user):
    key, certificate = user.home / "key", user.home / "certificate"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext"
    command += f" subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(command.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Hub(tls)) as user.hub:
        user.hub.publish(NEEDED)
        assert "name its authority in SSL_CERT_FILE" in user.error()
        assert "a URL that is not HTTPS" in user.error(SSL_CERT_FILE=certificate)
        user.hub.cdn_url = user.hub.url
        assert contents(user.resolve(CURL_CA_BUNDLE=certificate)) == NEEDED


def test_the_token_opens_a_gated_model_and_stays_with_the_hub(user, hub):
    hub.token = "hf_right"
    assert f"is gated: ask for access at {hub.url}/{MODEL}, and set HF_TOKEN" in user.error()
    user.cache.parent.mkdir(parents=True)
    (user.cache.parent / "token").write_text("hf_right\n")
    assert "check that the token" in user.error(HF_TOKEN="hf_wrong")
    assert "hf_wrong" not in user.log
    hub.requests.clear()
    assert contents(user.resolve()) == NEEDED
    seen = {(request.server, request.authorization) for request in hub.requests}
    assert seen == {("hub", "Bearer hf_right"), ("cdn", None)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (SMALL | UNNEEDED, "name a copy in safetensors"),
        ({"model.safetensors": WEIGHTS}, "has no config.json"),
        (NEEDED | {"config.json": b"{}"}, "config.json has no model_type"),
        (sharded({}), "has no weight_map"),
        (SMALL | index_of(["b.safetensors"]), "lacks b.safetensors"),
        (sharded({"a\n.safetensors": b"x"}), "too long or has a control character"),
        (sharded({"../../../../out.safetensors": b"x"}), "no .safetensors file beside it"),
        (sharded({"/out.safetensors": b"x"}), "no .safetensors file beside it"),
        (sharded({"more/part.safetensors": b"x"}), "no .safetensors file beside it"),
        (sharded({"part.bin": b"x"}), "no .safetensors file beside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_served_costs_no_weights(user, hub, files, cause):
    hub.publish(files)
    assert cause in user.error()
    assert hub.downloads("cdn") == []


def test_an_unknown_model_is_not_asked_for_twice(user, hub):
    assert "team/typo is neither a folder nor a model" in user.error("team/typo")
    assert "check the spelling" in user.log
    assert len(hub.requests) == 1
    assert not user.cache.exists()


def test_names_from_the_server_stay_in_the_cache(user, hub):
    hub.publish(NEEDED | {"additional_chat_templates/../../../../../out.jinja": b"x"})
    hub.lies = {"X-Linked-ETag": '"../../../out"'}
    assert "gives no hash to check model.safetensors against" in user.error()
    hub.lies = {"Location": "file://" + str(PROBE)}
    assert "a URL that is not HTTP" in user.error()
    hub.lies = {"Location": "model.safetensors"}
    assert "redirects more than 10 times" in user.error()
    hub.commits["../../../out"], hub.refs["main"] = NEEDED, "../../../out"
    assert "is it a hub?" in user.error()
    assert list(user.home.rglob("out*")) == []


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_broken_download_goes_on_where_it_stopped(user, hub, ignores_ranges):
    hub.faults, hub.ignores_ranges = ["cut", "busy"], ignores_ranges
    assert contents(user.resolve()) == NEEDED
    assert [request.range for request in hub.downloads("cdn")] == [None] + [f"bytes={HALF}-"] * 2


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_killed_download_is_resumed_and_checked(user, hub, is_damaged):
    hub.faults = ["hold"]
    with user.start():
        user.wait_for_half()
    if is_damaged:
        user.partial.write_bytes(bytes(HALF))
    assert contents(user.resolve()) == NEEDED
    ranges = [request.range for request in hub.downloads("cdn")]
    assert ranges == [None, f"bytes={HALF}-"] + [None] * is_damaged


@pytest.mark.parametrize(("fault", "cause"), [("flip", "match its hash"), ("long", "is longer")])
def test_wrong_bytes_never_become_a_blob(user, hub, fault, cause):
    hub.faults = [fault] * 2
    assert cause in user.error()
    assert list(user.blobs.glob(f"{WEIGHTS_HASH}*")) == []


def test_a_full_disk_says_what_to_do(user, hub):
    hub.lies = {"X-Linked-Size": 1 << 60}
    assert f"the weights of {MODEL} need 1 EiB" in user.error()
    assert hub.downloads("cdn") == []
    hub.lies = {}
    user.partial.symlink_to("/dev/full")
    assert "No space left on device: make room" in user.error()
    assert len(hub.downloads("cdn")) == 1


def test_a_second_process_waits_and_downloads_nothing(user, hub):
    hub.faults = ["hold"]
    with user.start() as first:
        user.wait_for_half()
        lock = user.cache / f".locks/models--team--tiny/{WEIGHTS_HASH}.lock"
        with pytest.raises(filelock.Timeout):  # huggingface_hub would wait too
            filelock.FileLock(lock).acquire(timeout=0)
        with user.start() as second:
            assert any("waiting for another process" in line for line in second.stderr)
            hub.released.set()
            assert contents(user.finish(first)) == contents(user.finish(second)) == NEEDED
    assert len(hub.downloads()) == len(NEEDED)


def test_a_terminal_gets_a_bar(user):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen:
        with open(terminal, "wb") as terminal:
            user.resolve(stderr=terminal)
            os.write(terminal.fileno(), b"\0")
            shown = b""
            while not shown.endswith(b"\0"):
                shown += screen.read(4096)
        assert b"\r[" in shown
        assert b"% of 195.3 KiB" in shown
        assert shown.endswith(b"\r\x1b[K\0")
