"""The wheel of `./run package wheel`, and pip's own build from git, each in a new environment."""

import re
import sys
from pathlib import Path

import pytest

from installed import assert_serves_from_disk_after_a_restart, call

ROOT = Path(__file__).parents[2]
USE_THE_LIBRARY = """
import kvferry
with kvferry.Client("sock", embed=True, ram="8MiB") as client:
    print(client.stat()["capacity_bytes"]["ram"])
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_does_the_main_job(source, tmp_path):
    (wheel,) = ROOT.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    wanted = wheel if source == "wheel" else f"git+file://{ROOT}"
    call("venv/bin/pip", "install", wanted, cwd=tmp_path, CMAKE_ARGS="-DKVFERRY_CUDA=OFF")
    assert_serves_from_disk_after_a_restart(tmp_path / "venv/bin/kvferry", tmp_path)
    assert call("venv/bin/python", "-c", USE_THE_LIBRARY, cwd=tmp_path) == f"{8 << 20}\n"
    if source == "wheel":
        (command,) = tmp_path.glob("venv/lib/*/site-packages/kvferry/lib/kvferry")
        links = dict(re.findall(r"(\w+)\S* => (\S+)", call("ldd", command, cwd=tmp_path)))
        for library in "liblmdb", "liburing", "libcurl":
            assert links[library].startswith(str(tmp_path))
