"""Builds the CUDA kernels and standalone.cc into a library, without CMake or libmxnet."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "tests/cuda/emulator"
CXX = os.environ.get("CXX", "c++")

_DEFINITIONS = [
    "-DMXOP_CUDA",
    "-DMXOP_WITHOUT_CPU_KERNELS",
    *(f"-DMSHADOW_USE_{part}=0" for part in ("CBLAS", "MKL", "CUDA", "F16C", "SSE")),
]


class BuildError(Exception):
    """Something that the build needs is missing, or a compiler failed."""


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_headers(given: Path | None) -> Path:
    """Returns the folder that holds mshadow's headers: the given one, or MXNet's."""
    for folder in [given] if given else [p / "include" for p in _package_folders("mxnet")]:
        if (folder / "mshadow/tensor.h").is_file():
            return folder.resolve()
    raise BuildError("pass --headers DIR, with a copy of the folder mxnet/include of MXNet's wheel")


def _sources() -> list[Path]:
    kernels = sorted(ROOT.glob("src/**/*.cu"))
    operators = {path for kernel in kernels for path in kernel.parent.glob("*_op.cc")}
    host = [ROOT / "src/definition/options.cc", ROOT / "src/definition/inference.cc"]
    return [*kernels, *sorted(operators), *host, ROOT / "tools/gpu/standalone.cc"]


def _run(command: list[str | Path]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(str(error)) from None


def _compile(commands: dict[Path, list[str]], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    objects = {source: folder / f"{source.parent.name}_{source.name}.o" for source in commands}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda s: _run([*commands[s], "-c", s, "-o", objects[s]]), commands))
    return list(objects.values())


def _common_flags(headers: Path) -> list[str]:
    return ["-std=c++17", *_DEFINITIONS, f"-I{ROOT / 'src'}", "-isystem", str(headers)]


def _cublas_flags(nvcc: str) -> tuple[list[str], list[str]]:
    """Takes cuBLAS from NVIDIA's wheels if they match nvcc, and else from nvcc's toolkit."""
    try:
        version = re.search(
            r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True)
        )
    except OSError as error:
        raise BuildError(f"{error}: put nvcc on the PATH, or pass --nvcc or --emulator") from None
    assert version
    for package in _package_folders("nvidia"):
        for library in package.glob(f"*/lib/libcublas.so.{version[1]}"):
            link = [
                f"-L{library.parent}",
                f"-l:{library.name}",
                f"-Xlinker=-rpath,{library.parent}",
            ]
            return ["-isystem", str(library.parents[1] / "include")], link
    toolkit = Path(shutil.which(nvcc) or nvcc).resolve().parents[1]
    return [], ["-lcublas", f"-Xlinker=-rpath,{toolkit}/lib64:{toolkit}/lib"]


def build_with_nvcc(folder: Path, headers: Path, nvcc: str, architecture: str) -> Path:
    """Returns the library for a real GPU."""
    include, link = _cublas_flags(nvcc)
    device = [f"-arch={architecture}", "-lineinfo", "--extended-lambda", "--expt-relaxed-constexpr"]
    command = [nvcc, "-O2", "-Xcompiler=-fPIC", *_common_flags(headers), *include]
    # standalone.cc includes the kernels' runtime.h, so it is CUDA too.
    commands = {
        source: [*command, "-x", "cu", *device]
        if source.suffix == ".cu" or source.stem == "standalone"
        else command
        for source in _sources()
    }
    objects = _compile(commands, folder)
    library = folder / "libmxop_standalone.so"
    _run([nvcc, "-shared", device[0], *objects, *link, "-Xlinker=--no-undefined", "-o", library])
    return library


def build_with_emulator(
    folder: Path, headers: Path, sanitizer: str | None, program: Path | None = None
) -> Path:
    """Returns the library on the emulator, or instead a program made from one .cu file."""
    sanitize = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    base = [CXX, "-g1", "-fPIC", *_common_flags(headers), f"-I{EMULATOR}", "-xc++"]
    commands = {
        source: [*base, "-Og", *sanitize] if source.suffix == ".cu" else [*base, "-O0"]
        for source in ([program] if program else _sources())
    }
    # The emulator tells TSan what it does, rather than being watched by it.
    for source in EMULATOR.glob("*.cc"):
        commands[source] = [*base, "-O2", *["-DMXOP_TSAN"] * (sanitizer == "thread")]
    result = folder / (program.stem if program else "libmxop_standalone.so")
    _run(
        [
            CXX,
            *([] if program else ["-shared"]),
            *sanitize,
            *_compile(commands, folder),
            "-o",
            result,
        ]
    )
    return result
