"""The options that every engine's connector takes."""

import os
import re
import tempfile

import pytest

import kvferry
from kvferry._checkpoints import checkpoint_path, fingerprint_of_text
from kvferry._engines import Options
from support import run


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"Socket": "s"}, "no option 'Socket'; it has socket, "),
        ({"timeout_ms": "5"}, "'timeout_ms' must be a whole number above 0, not '5'"),
        ({"timeout_ms": 0}, "above 0"),
        ({"chunk_tokens": True}, "whole number"),
        ({"embed": "false"}, "true or false"),
        ({"fingerprint": ""}, "must be text"),
        ({"socket": "s", "disk": "d"}, "disk would configure an embedded store"),
    ],
)
def test_a_wrong_option_is_named(given, words):
    with pytest.raises(kvferry.InvalidError, match=words):
        Options.parse(given)


def test_every_flag_of_the_store_is_an_option():
    usage = run("store", "--help").stdout
    flags = {name.replace("-", "_"): "1" for name in re.findall(r"^  --(\S+)", usage, re.MULTILINE)}
    del flags["socket"]
    assert Options.parse(flags).store_flags == flags


def test_a_store_is_embedded_unless_one_is_named(monkeypatch):
    assert Options.parse({"ram": "1GiB"}).embeds
    assert not Options.parse({"socket": "s"}).embeds
    assert Options.parse({"socket": "s", "embed": True}).embeds
    monkeypatch.setenv("KVFERRY_SOCKET", "named.sock")
    assert not Options.parse({}).embeds
    assert Options.parse({}).socket_path().name == "named.sock"


def test_the_default_socket_is_not_sought_where_others_can_write(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    own = folder / f"kvferry-{os.geteuid()}"
    assert Options().socket_path() == own / "store.sock"
    own.chmod(0o777)
    with pytest.raises(kvferry.InvalidError, match="only you can write"):
        Options().socket_path()


def test_a_fingerprint_is_its_hex_digits_or_any_text():
    assert fingerprint_of_text("ab" * 32) == b"\xab" * 32
    assert len({fingerprint_of_text(text) for text in ("ab" * 31, "step 1", "step 2")}) == 3


def test_a_hub_id_leads_to_the_snapshot_of_its_revision(folder):
    repository = folder / "models--team--model"
    for name in ("refs", "snapshots/1a", "snapshots/2b"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text("2b")
    found = [checkpoint_path("team/model", revision, str(folder)).name for revision in (None, "1a")]
    assert found == ["2b", "1a"]
    with pytest.raises(kvferry.InvalidError, match="cannot find the files of 'team/model'"):
        checkpoint_path("team/model", "other", str(folder))
