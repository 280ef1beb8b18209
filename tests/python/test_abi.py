"""The binding against kvferry.h, as the C compiler reads it."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import kvferry
from kvferry import _abi
from support import run_python

HEADER = Path(__file__).parents[2] / "include" / "kvferry.h"
SOURCE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.S)


def test_layouts_and_constants_are_those_of_the_header(tmp_path):
    compiler = shutil.which(os.environ.get("CC", "cc"))
    if compiler is None:
        pytest.skip("no C compiler")
    expected = {name: value for name, value in vars(_abi).items() if name.startswith("KVF_")}
    expected |= {f"KVF_{status.name}": status.value for status in kvferry.Status}
    expected |= {f"KVF_ATTENTION_{kind.name}": kind.value for kind in kvferry.Attention}
    expected |= {f"KVF_TIER_{tier.name}": tier.value for tier in kvferry.Tier}
    structures = re.findall(r"typedef struct (\w+) \{(.*?)\}", SOURCE, flags=re.S)
    assert structures
    for name, body in structures:
        structure = getattr(_abi, name)
        fields = re.findall(r"(\w+)(?:\[\w+\])?;", body)
        assert [field for field, _ in structure._fields_] == fields
        expected[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field in fields:
            expected[f"offsetof({name}, {field})"] = getattr(structure, field).offset
            expected[f"sizeof((({name} *)0)->{field})"] = getattr(structure, field).size

    prints = "".join(f'printf("%lld\\n", (long long){each});\n' for each in expected)
    probe = tmp_path / "probe.c"
    probe.write_text(f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{\n{prints}}}\n')
    subprocess.run([compiler, probe, "-o", tmp_path / "probe"], check=True)
    values = map(int, subprocess.check_output([tmp_path / "probe"]).split())
    assert dict(zip(expected, values, strict=True)) == expected


def test_every_function_is_bound_with_all_its_arguments():
    declared = {
        name: 0 if arguments == "void" else arguments.count(",") + 1
        for name, arguments in re.findall(r"^KVF_API [^(]*?(\w+)\((.*?)\);", SOURCE, re.S | re.M)
    }
    assert {name: len(types) - 1 for name, types in _abi.FUNCTIONS.items()} == declared


def test_every_status_is_bound():
    body = re.search(r"enum kvf_status \{(.*?)\}", SOURCE, flags=re.S)[1]
    assert re.findall(r"KVF_(\w+)", body) == [status.name for status in kvferry.Status]


def test_the_versions_agree():
    project = (HEADER.parents[1] / "pyproject.toml").read_text()
    assert kvferry.library_version() == kvferry.__version__
    assert f'\nversion = "{kvferry.__version__}"\n' in project


def test_the_package_works_without_torch():
    code = """
        import sys
        sys.modules["torch"] = None
        import kvferry
        print(kvferry.rank_heads(8, 2, 1))
    """
    assert run_python(code).stdout == "range(4, 8)\n"


def test_a_missing_library_is_named(tmp_path):
    code = """
        import kvferry
        try:
            kvferry.library_version()
        except kvferry.Error as error:
            print(error)
    """
    missing = str(tmp_path / "libkvferry.so")
    message = run_python(code, KVFERRY_LIBRARY=missing).stdout
    assert missing in message
    assert "KVFERRY_LIBRARY" in message


def test_the_console_script_becomes_the_command():
    code = "from kvferry._command import main; main()"
    direct = [kvferry.command_path(), "--version"]
    assert run_python(code, "--version").stdout == subprocess.check_output(direct, text=True)
