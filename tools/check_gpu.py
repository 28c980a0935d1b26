"""Builds the CUDA kernels, checks them against float64, times them and sanitizes them.

It needs nvcc, CMake, NumPy, PyTorch and MXNet's headers, but no network, and not MXNet itself,
whose wheels do not run on GPUs after Ampere. With --emulator it needs no GPU either.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python"))

from gpu import build, headers, verify
from gpu.standalone import Library

# In the order in which they run: the slowest, which tells the least, comes last.
STEPS = ["verify", "time", "sanitize"]
# Each tool gets this long, which keeps the whole run under ten minutes.
SANITIZER_SECONDS = 90
_START = time.monotonic()


def _announce(title: str) -> None:
    print(f"== {title} (after {time.monotonic() - _START:.0f} s)")


def _verify_under(prefix: list[str], library: Path, timeout: float | None = None) -> bool:
    command = [*prefix, sys.executable, __file__, "--verify-quickly", str(library)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait(timeout) == 0
        except subprocess.TimeoutExpired:
            print(f"FAILED: not finished after {timeout} s")
            return False
        finally:
            if process.poll() is None:  # With its children, which would stay on the GPU.
                os.killpg(process.pid, signal.SIGKILL)


def _run_compute_sanitizer(library: Path, nvcc: str) -> bool:
    beside_nvcc = Path(shutil.which(nvcc) or nvcc).resolve().with_name("compute-sanitizer")
    program = shutil.which(str(beside_nvcc)) or shutil.which("compute-sanitizer")
    if program is None:
        print("FAILED: compute-sanitizer is neither beside nvcc nor on the PATH")
        return False
    # Only memcheck looks into NVIDIA's kernels too. The option's name depends on the version.
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    only_ours = ["--kernel-name" if "--kernel-name" in usage else "--kernel-regex", "kns=TeamLoop"]
    results = []
    for tool in ("memcheck", "racecheck", "synccheck"):
        _announce(f"compute-sanitizer {tool}")
        prefix = [
            program,
            f"--tool={tool}",
            "--error-exitcode=1",
            *only_ours * (tool != "memcheck"),
        ]
        results.append(_verify_under(prefix, library, SANITIZER_SECONDS))
    return all(results)


def _run_thread_sanitizer(library: Path) -> bool:
    _announce("ThreadSanitizer")
    runtime = subprocess.check_output([build.CXX, "-print-file-name=libtsan.so"], text=True).strip()
    settings = [f"LD_PRELOAD={runtime}", "OPENBLAS_NUM_THREADS=1", "TSAN_OPTIONS=halt_on_error=1"]
    # TSan's fixed layout does not fit the address randomisation of recent kernels.
    return _verify_under(["setarch", os.uname().machine, "-R", "env", *settings], library)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prepare",
        action="store_true",
        help="only copy the headers into build/mxnet-include, from MXNet or from its wheel",
    )
    parser.add_argument("--headers", type=Path, metavar="DIR", help="a copy of mxnet/include")
    parser.add_argument(
        "--library", type=Path, metavar="PATH", help="a libmxop_standalone.so, in place of a build"
    )
    parser.add_argument("--nvcc", default="nvcc")
    parser.add_argument("--arch", default="native", help="nvcc's -arch")
    parser.add_argument("--emulator", action="store_true", help="use g++ and TSan instead of a GPU")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS, help="none only builds")
    parser.add_argument("--build-dir", type=Path, default=build.ROOT / "build/check_gpu")
    parser.add_argument("--verify-quickly", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.library and not args.library.is_file():
        parser.error(f"--library must be a file, got {args.library}")
    return args


def _build_on_emulator(args: argparse.Namespace, sanitizer: str | None) -> Path:
    _announce("building for ThreadSanitizer" if sanitizer else "building on the emulator")
    folder = args.build_dir.resolve() / ("tsan" if sanitizer else "emulator")
    return build.build_with_emulator(folder, headers.find(args.headers), sanitizer)


def _library(args: argparse.Namespace) -> Path:
    if args.library:
        return args.library.resolve()
    if args.emulator:
        return _build_on_emulator(args, None)
    _announce("building with nvcc")
    folder = args.build_dir.resolve() / "nvcc"
    return build.build_with_nvcc(folder, headers.find(args.headers), args.nvcc, args.arch)


def _import_torch() -> bool:
    """Whichever comes first chooses NVIDIA's libraries for both. PyTorch may fail with others."""
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    try:
        importlib.import_module("torch")
    except ImportError as error:
        print(f"FAILED: the step `time` needs PyTorch, and is left out: {error}")
        return False
    return True


def main() -> int:
    """Returns 0 if every check passed. A missed speed target is reported, but is no failure."""
    args = _parse_arguments()
    if args.verify_quickly:
        return 0 if verify.verify(Library(args.verify_quickly), quick=True) else 1
    if args.prepare:
        print(f"The headers are in {headers.prepare(args.headers)}")
        return 0

    can_time = "time" in args.steps and _import_torch()
    passed = can_time or "time" not in args.steps
    if not (args.emulator and args.steps == ["sanitize"]):  # That step has a build of its own.
        library = _library(args)
    if "verify" in args.steps:
        _announce("values, gradients and errors against float64")
        passed &= verify.verify(Library(library), quick=False)
    if can_time:
        from gpu import timing

        _announce("forward + backward, beside PyTorch")
        passed &= timing.report(Library(library), args.emulator)
    if "sanitize" in args.steps and args.emulator:
        passed &= _run_thread_sanitizer(_build_on_emulator(args, "thread"))
    elif "sanitize" in args.steps:
        passed &= _run_compute_sanitizer(library, args.nvcc)
    _announce("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # A run that is cut short keeps what it has found.
        sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(main())
    except build.BuildError as error:
        sys.exit(f"check_gpu: {error}")
