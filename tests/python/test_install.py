"""`cmake --install` and the Debian package, from the build that is being tested."""

import shutil
from pathlib import Path

import pytest

import kvferry
from installed import assert_serves_from_disk_after_a_restart, call

EXAMPLES = Path(__file__).parents[2] / "examples"
BUILD = kvferry.command_path().parent

pytestmark = pytest.mark.skipif(
    not (BUILD / "CPackConfig.cmake").exists(), reason="the library is not in a build folder"
)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since it was installed."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", "first", "--component", "main", cwd=folder)
    return (folder / "first").rename(folder / "usr")


def test_the_installed_command_does_the_main_job(prefix, folder):
    assert_serves_from_disk_after_a_restart(prefix / "bin/kvferry", folder)


def test_the_example_builds_with_pkg_config_and_with_cmake(prefix, folder):
    source = EXAMPLES / "roundtrip.c"
    assert len(source.read_text().splitlines()) < 100
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = call("pkg-config", "--cflags", "--libs", "kvferry", cwd=folder, **search).split()
    call("cc", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", "first", cwd=folder)
    call("cmake", "-S", EXAMPLES, "-B", "second", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    call("cmake", "--build", "second", cwd=folder)
    stored = call("./first", cwd=folder, LD_LIBRARY_PATH=str(prefix / "lib"))
    assert stored == "stored 1024 tokens, with the value 42\n"
    assert call("second/roundtrip", cwd=folder) == stored.replace("stored", "loaded")


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="this is not Debian")
def test_the_debian_package_does_the_main_job(folder):
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, cwd=folder)
    assert len(list(folder.glob("kvferry-cuda_*.deb"))) == (BUILD / "libkvferry_cuda.so").exists()
    (package,) = folder.glob("kvferry_*.deb")
    needs = call("dpkg-deb", "--field", package, "Depends", cwd=folder)
    assert "liblmdb0" in needs
    assert "cuda" not in needs
    call("dpkg-deb", "--extract", package, "root", cwd=folder)
    assert_serves_from_disk_after_a_restart(folder / "root/usr/bin/kvferry", folder)
