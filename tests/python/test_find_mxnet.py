"""Finding the parts of an MXNet that was built from source. tools/check_install.py builds there."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from host_copy import INSTALLED, THIRD_PARTY, source_tree

ROOT = Path(__file__).parents[2]
SETTINGS = ("LD_LIBRARY_PATH", "MXNET_LIBRARY_PATH", "MXNET_INCLUDE_PATH", "CUDACXX", "CUDA_HOME")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in (*SETTINGS, "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    tree = tmp_path / "a tree"
    monkeypatch.setenv("PYTHONPATH", str(source_tree(tree).parent))
    put_library(tree / "lib")
    return tree


def put_library(folder):
    folder.mkdir()
    (folder / "libmxnet.so").symlink_to(INSTALLED / "libmxnet.so")
    return folder / "libmxnet.so"


def find(*arguments):
    command = [sys.executable, ROOT / "tools/find_mxnet.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def parts(*arguments):
    result = find(*arguments)
    assert result.returncode == 0, result.stderr
    return dict(line.split("=", 1) for line in result.stdout.splitlines())


def test_a_wheel_has_all_parts_in_its_package(tree):
    assert parts(INSTALLED) == {
        "MXNET_DIR": str(INSTALLED),
        "MXNET_LIBRARY": str(INSTALLED / "libmxnet.so"),
        "MXOP_HEADERS": str(INSTALLED.resolve() / "include"),
        "MXNET_LIB_API": str(INSTALLED.resolve() / "src/lib_api.cc"),
    }


@pytest.mark.parametrize("links", ["present", "absent", "as text"])
def test_headers_are_found_with_or_without_gits_links(links, tree):
    for name, place in THIRD_PARTY.items():
        if links == "present":
            (tree / "include" / name).symlink_to(f"../{place}/{name}")
        elif links == "as text":
            (tree / "include" / name).write_text(f"../{place}/{name}")
    folders = ["include", *([] if links == "present" else THIRD_PARTY.values())]
    found = parts()
    assert found["MXOP_HEADERS"] == ";".join(str(tree / folder) for folder in folders)
    assert found["MXNET_LIB_API"] == str(tree / "src/lib_api.cc")


@pytest.mark.parametrize("place", ["lib", "build", "LD_LIBRARY_PATH", "MXNET_LIBRARY_PATH"])
def test_the_library_is_the_one_that_mxnet_loads(place, tree, monkeypatch):
    if place.islower():
        (tree / "lib").rename(tree / place)
    else:  # These come before the one in lib.
        library = put_library(tree / place)
        monkeypatch.setenv(place, str(library if place.startswith("MXNET") else library.parent))
    assert Path(parts()["MXNET_LIBRARY"]).parent.resolve() == tree / place


def test_a_package_away_from_its_sources_takes_two_variables(tree, tmp_path, monkeypatch):
    (tmp_path / "lib/site").mkdir(parents=True)
    package = (tree / "python/mxnet").rename(tmp_path / "lib/site/mxnet")
    assert "Set MXNET_LIBRARY_PATH" in find(package).stderr
    monkeypatch.setenv("MXNET_LIBRARY_PATH", str(tree / "lib/libmxnet.so"))
    assert "Set MXNET_INCLUDE_PATH" in find(package).stderr
    monkeypatch.setenv("MXNET_INCLUDE_PATH", str(tree / "include"))
    assert parts(package)["MXNET_LIB_API"] == str(tree / "src/lib_api.cc")


@pytest.mark.parametrize(
    ("removed", "tried"),
    [
        ("lib", ["python/mxnet/libmxnet.so", "python/mxnet/../../build/libmxnet.so"]),
        ("include", ["python/mxnet/include", "python/mxnet/../../include"]),
        ("3rdparty/tvm", ["include/nnvm/node.h", "3rdparty/tvm/nnvm/include/nnvm/node.h"]),
        ("src", ["src/lib_api.cc"]),
    ],
)
def test_a_missing_part_is_named_with_the_places_tried(removed, tried, tree):
    shutil.rmtree(tree / removed)
    result = find()
    assert result.returncode == 1
    assert result.stderr.startswith(f"Cannot build against MXNet 1.9.1 in {tree}/python/mxnet.")
    assert all(f"{tree}/{path}" in result.stderr for path in tried)


def test_a_folder_that_is_not_the_package_is_refused(tree):
    assert "is not the folder of MXNet's Python package" in find(tree).stderr


def test_the_standalone_build_gets_the_headers_in_one_folder(tree, tmp_path):
    code = (
        "import sys; from gpu import headers as h; h.PREPARED = h.Path(sys.argv[1]); h.find(None)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "one"], cwd=ROOT / "tools", check=True)
    assert {path.name for path in (tmp_path / "one").iterdir()} == {"mxnet", *THIRD_PARTY}


def test_cmake_sees_that_a_tree_has_cuda_and_builds_without_nvcc(tree, tmp_path):
    library = tree / "lib/libmxnet.so"
    library.unlink()
    code = b'__attribute__((section(".nv_fatbin"))) int kernels = 1;'
    subprocess.run(["c++", "-xc++", "-shared", "-o", library, "-"], input=code, check=True)
    # Hides any nvcc of this machine, and nothing else.
    (tmp_path / "bin").mkdir()
    for program in ("as", "ld", "c++", "nm", "readelf", "ar", "ranlib", "uname", "ninja"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    command = [shutil.which("cmake"), "-GNinja", "-S", ROOT, "-B", tmp_path / "build"]
    command += [f"-DPython_EXECUTABLE={python}", "-DMXOP_DEFAULT_TOOLKIT=missing"]
    environment = {**os.environ, "PATH": str(tmp_path / "bin")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "This MXNet has CUDA, but no suitable nvcc" in " ".join(result.stderr.split())
    assert f'-isystem "{tree}/3rdparty/mshadow"' in (tmp_path / "build/build.ninja").read_text()
