"""Has CMake build the standalone host, with nvcc or on the emulator."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CXX = os.environ.get("CXX", "c++")

_SANITIZERS = {"thread": "MXOP_SANITIZE_THREADS", "address": "MXOP_SANITIZE"}


class BuildError(Exception):
    """Something that the build needs is missing, or a compiler failed."""


def package_folders(name: str) -> list[Path]:
    """Returns where a Python package lies, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def run(*command: str | Path) -> None:
    """Runs a step of a build."""
    try:
        subprocess.run(command, check=True)
    except OSError as error:
        raise BuildError(str(error)) from None
    except subprocess.CalledProcessError:
        raise BuildError(f"`{' '.join(map(str, command))}` failed, as shown above") from None


def _build(folder: Path, headers: Path, **settings: str | Path) -> Path:
    settings |= {"MXOP_STANDALONE": "ON", "MXOP_HEADERS": headers}
    settings["MXOP_WERROR"] = os.environ.get("MXOP_WERROR", "OFF")
    # A folder keeps its generator.
    ninja = ["-GNinja"] if shutil.which("ninja") and not (folder / "Makefile").exists() else []
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", ROOT, "-B", folder, "--log-level=WARNING", *ninja, *options)
    run("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))
    return folder / "libmxop_standalone.so"


def _cublas_of_wheels(nvcc: str) -> Path | None:
    """PyTorch loads this one, and the cuSOLVER beside it, so ours should be built for them."""
    version = re.search(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    assert version
    pattern = f"*/lib/libcublas.so.{version[1]}"
    found = (library for package in package_folders("nvidia") for library in package.glob(pattern))
    return next((library.parents[1] for library in found), None)


def build_with_nvcc(folder: Path, headers: Path, nvcc: str, architecture: str) -> Path:
    """Returns the library for a real GPU. `architecture` is as in nvcc's -arch."""
    compiler = shutil.which(nvcc)
    if compiler is None:
        raise BuildError(f"there is no {nvcc}: put nvcc on the PATH, or pass --nvcc or --emulator")
    in_cmakes_terms = re.sub(r"compute_(\w+)", r"\1-virtual", architecture.removeprefix("sm_"))
    return _build(
        folder,
        headers,
        MXOP_CUDA="ON",
        CMAKE_BUILD_TYPE="Release",
        CMAKE_CUDA_COMPILER=os.path.abspath(compiler),
        CMAKE_CUDA_ARCHITECTURES=in_cmakes_terms,
        MXOP_CUBLAS_DIR=_cublas_of_wheels(compiler) or "",
    )


def build_with_emulator(folder: Path, headers: Path, sanitizer: str | None) -> Path:
    """Returns the library on the emulator. `sanitizer` is "thread", "address" or None."""
    sanitize = {_SANITIZERS[sanitizer]: "ON"} if sanitizer else {}
    return _build(folder, headers, MXOP_CUDA_EMULATOR="ON", CMAKE_BUILD_TYPE="None", **sanitize)
