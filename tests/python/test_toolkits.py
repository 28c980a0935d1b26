"""Which nvcc the build takes, and what it says and chooses for each version."""

import shutil
import subprocess
from pathlib import Path

import pytest

RULES = Path(__file__).resolve().parents[2] / "cmake/CudaVersions.cmake"
BEFORE_TURING = "50-real;60-real;70-real;"


def configure(version, folder):
    """Returns CMake's status, the default architectures, and its messages on one line."""
    (folder / "script.cmake").write_text(f"""
include("{RULES}")
mxop_check_toolkit({version})
mxop_default_architectures({version} architectures)
message(STATUS "${{architectures}}")
""")
    command = ["cmake", "-P", folder / "script.cmake"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout.strip("- \n"), " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("version", "architectures"),
    [
        ("11.0.221", BEFORE_TURING + "75-real;80"),
        ("11.1.74", BEFORE_TURING + "75-real;80-real;86"),
        ("11.7.99", BEFORE_TURING + "75-real;80-real;86"),
        ("11.8.89", BEFORE_TURING + "75-real;80-real;86-real;90"),
        ("12.9.86", BEFORE_TURING + "75-real;80-real;86-real;90"),
    ],
)
def test_architectures_fit_the_version(version, architectures, tmp_path):
    assert configure(version, tmp_path) == (0, architectures, "")


def test_nvcc_13_warns_of_what_it_drops(tmp_path):
    status, architectures, messages = configure("13.0.88", tmp_path)
    assert (status, architectures) == (0, "75-real;80-real;86-real;90")
    assert "will not run on a V100 or an older GPU, and needs driver 580" in messages


def test_nvcc_10_is_refused(tmp_path):
    status, _, messages = configure("10.2.89", tmp_path)
    assert status == 1
    assert "need nvcc 11.0 or later" in messages
    assert "got 10.2.89" in messages


# In the order of the search.
TOOLKITS = ["named", "path", "home", "cuda_path", "default", "site/nvidia/cu13", "user/nvidia/cu13"]


def choose(folder, toolkits, **settings):
    """Returns the toolkit whose nvcc is taken, or OFF or nothing, and CMake's messages."""
    for toolkit, version in toolkits.items():
        nvcc = folder / toolkit / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {version}, V{version}.1")
        nvcc.chmod(0o755)
    (folder / "script.cmake").write_text(f"""
cmake_minimum_required(VERSION 3.18)
include("{RULES.with_name("Nvcc.cmake")}")
if(MXOP_CUDA)
  message(STATUS "chose ${{nvcc}}")
else()
  message(STATUS "chose OFF")
endif()
""")
    defaults = {"MXOP_CUDA": "AUTO", "MXNET_HAS_CUDA": "ON", "MXNET_DIR": folder / "user/mxnet"}
    defaults |= {"MXOP_DEFAULT_TOOLKIT": folder / "default", "Python_SITELIB": folder / "site"}
    environment = {"PATH": folder / "path/bin", "CUDA_HOME": folder / "home"}
    environment["CUDA_PATH"] = folder / "cuda_path"
    if "named" in toolkits:
        environment["CUDACXX"] = f"{folder}/named/bin/nvcc -allow-unsupported-compiler"
    options = [f"-D{name}={value}" for name, value in (defaults | settings).items()]
    command = [shutil.which("cmake"), *options, "-P", folder / "script.cmake"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    chosen = result.stdout.partition("chose ")[2].strip()
    return chosen.removeprefix(f"{folder}/").removesuffix("/bin/nvcc"), result.stderr


@pytest.mark.parametrize("first", TOOLKITS)
def test_nvcc_is_searched_in_order(first, tmp_path):
    present = dict.fromkeys(TOOLKITS[TOOLKITS.index(first) :], "13.0")
    assert choose(tmp_path, present) == (first, "")


def test_an_old_nvcc_is_passed_over(tmp_path):
    assert choose(tmp_path, {"path": "10.1", "default": "11.7"}) == ("default", "")


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({"MXNET_HAS_CUDA": "OFF"}, "OFF"),
        ({"MXNET_HAS_CUDA": "OFF", "MXOP_CUDA": "ON"}, "path"),
        ({"MXOP_CUDA": "OFF"}, "OFF"),
        ({"MXOP_CUDA_EMULATOR": "ON"}, "OFF"),
        ({"CMAKE_CUDA_COMPILER": "mine/bin/nvcc"}, "mine"),
    ],
)
def test_mxnet_decides_unless_the_user_does(settings, chosen, tmp_path):
    assert choose(tmp_path, {"path": "12.4"}, **settings) == (chosen, "")


@pytest.mark.parametrize(("setting", "chosen"), [("AUTO", "OFF"), ("ON", "")])
def test_without_nvcc_the_build_says_how_to_get_one(setting, chosen, tmp_path):
    result, messages = choose(tmp_path, {"path": "10.1"}, MXOP_CUDA=setting)
    assert result == chosen
    assert 'pip install "cuda-toolkit[nvcc,' in messages
