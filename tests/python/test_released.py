"""What each release exported and stored still works.

For a new release, `python test_released.py VERSION` adds its folder to tests/released.
"""

import ctypes
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import kvferry
from kvferry import _abi
from kvferry._library import library_path
from support import run, same_bits

ROOT = Path(__file__).parents[2]
RELEASES = sorted((ROOT / "tests/released").iterdir())
TOKENS, BLOCK_TOKENS, HEADS, WIDTH = 80, 16, 2, 16
BLOCKS = list(range(TOKENS // BLOCK_TOKENS))
DTYPES = (torch.bfloat16, torch.float32)  # coded, and raw


def exported():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library_path()], text=True)
    return set(re.findall(r" [^A ] (\S+)$", listing, re.MULTILINE))


def layouts():
    """From the binding, which test_abi.py holds against the header."""
    constants = {name: value for name, value in vars(_abi).items() if name.startswith("KVF_")}
    for kind in kvferry.Status, kvferry.Attention, kvferry.Tier:
        constants |= {f"{kind.__name__}.{each.name}": each.value for each in kind}
    structures = {
        name: {
            "size": ctypes.sizeof(structure),
            "fields": {
                field: f"{getattr(structure, field).offset}+{getattr(structure, field).size}"
                for field, _ in structure._fields_
            },
        }
        for name, structure in vars(_abi).items()
        if name.startswith("kvf_") and hasattr(structure, "_fields_")
    }
    return {"constants": constants, "structures": structures}


def make_space(dtype):
    entry_bytes = 2 * WIDTH * dtype.itemsize
    sliding = {"attention": kvferry.Attention.SLIDING, "window_tokens": 2 * TOKENS}
    layers = [kvferry.LayerSpec(HEADS, entry_bytes, **kind) for kind in ({}, sliding) * 8]
    config = {"model_type": "test", "rope_theta": 1e4}
    return kvferry.Namespace(
        fingerprint=bytes(range(32)), config=config, dtype=dtype, layers=layers, chunk_tokens=32
    )


def make_kv(dtype):
    """From a hash, since a generator's numbers may change with torch."""
    shape = (16, 1, len(BLOCKS), BLOCK_TOKENS, HEADS, 2 * WIDTH)
    noise = torch.tensor(list(hashlib.shake_128(b"kv").digest(67))) - 128
    values = noise[torch.arange(torch.Size(shape).numel()) % len(noise)].view(shape)
    return (values + torch.arange(16).view(-1, 1, 1, 1, 1, 1)).to(dtype)


def open_store(folder):
    options = {"ram": "4MiB", "disk": folder / "disk", "disk_size": "8MiB"}
    return kvferry.Client(folder / "sock", embed=True, **options)


def pages_of(client, space, kv):
    return kvferry.Pages(client, space, [list(layer) for layer in kv])


def test_the_library_exports_the_headers_functions_and_versions_each():
    header = (ROOT / "include/kvferry.h").read_text()
    declared = re.findall(r"^KVF_API [^(]*?(\w+)\(", header, re.MULTILINE)
    names = [re.fullmatch(r"(\w+)@@?KVFERRY_[\d.]+", symbol)[1] for symbol in exported()]
    assert set(names) == set(declared)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_no_symbol_is_gone(release):
    listed = (release / "symbols.txt").read_text().split()
    assert listed
    assert {each.replace("@@", "@") for each in listed} <= {
        each.replace("@@", "@") for each in exported()
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_constants_stay_and_structures_grow_only_past_their_padding(release):
    old, new = json.loads((release / "layouts.json").read_text()), layouts()
    assert old["constants"].items() <= new["constants"].items()
    assert old["structures"]
    for name, was in old["structures"].items():
        fields = new["structures"][name]["fields"]
        assert was["fields"].items() <= fields.items()
        for added in fields.keys() - was["fields"].keys():
            assert "size" in fields, f"{name} cannot grow"
            assert int(fields[added].partition("+")[0]) >= was["size"], f"{name}.{added}"


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_its_directory_opens_whole(release, folder):
    subprocess.run(["tar", "-xf", release / "disk.tar.gz", "-C", folder], check=True)
    with open_store(folder) as client:
        for dtype in DTYPES:
            space, kv = make_space(dtype), torch.zeros_like(make_kv(dtype))
            prompt = kvferry.Prompt(space, range(TOKENS), tenant="kept", salt="s")
            assert client.lookup(prompt).tokens == TOKENS
            pages_of(client, space, kv).load(prompt, BLOCKS).wait()
            assert same_bits(kv, make_kv(dtype))
            assert not client.lookup(
                kvferry.Prompt(space, range(TOKENS), tenant="purged", salt="s")
            )
    run("check", folder / "disk")


def add_release(release):
    release.mkdir(exist_ok=True)
    (release / "symbols.txt").write_text("".join(f"{each}\n" for each in sorted(exported())))
    (release / "layouts.json").write_text(json.dumps(layouts(), indent=1) + "\n")
    with tempfile.TemporaryDirectory(prefix="kvf-") as path:
        with open_store(Path(path)) as client:
            for dtype in DTYPES:
                space = make_space(dtype)
                for tenant in "kept", "purged":
                    prompt = kvferry.Prompt(space, range(TOKENS), tenant=tenant, salt="s")
                    pages_of(client, space, make_kv(dtype)).store(prompt, BLOCKS).wait()
            client.flush()
            client.purge(tenant="purged")
            assert client.stat()["compression_saved_bytes"] > 0
        packing = ["--sparse", "--numeric-owner", "-caf", release / "disk.tar.gz"]
        subprocess.run(["tar", *packing, "-C", path, "disk"], check=True)


if __name__ == "__main__":
    add_release(ROOT / "tests/released" / sys.argv[1])
