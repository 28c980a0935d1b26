"""What the build says and chooses for each version of nvcc."""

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
        ("12.9.86", BEFORE_TURING + "75-real;80-real;86"),
    ],
)
def test_architectures_fit_the_version(version, architectures, tmp_path):
    assert configure(version, tmp_path) == (0, architectures, "")


def test_nvcc_13_warns_of_what_it_drops(tmp_path):
    status, architectures, messages = configure("13.0.88", tmp_path)
    assert (status, architectures) == (0, "75-real;80-real;86")
    assert "will not run on a V100 or an older GPU, and needs driver 580" in messages


def test_nvcc_10_is_refused(tmp_path):
    status, _, messages = configure("10.2.89", tmp_path)
    assert status == 1
    assert "need nvcc 11.0 or later" in messages
    assert "got 10.2.89" in messages
