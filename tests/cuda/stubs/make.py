"""Writes stand-ins for all of NVIDIA's libraries that a CUDA build of MXNet is linked to.

With their folder on LD_LIBRARY_PATH, that MXNet runs on the emulator's two GPUs. What runtime.cc
does not define returns success and does nothing.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
from pathlib import Path

_NVIDIAS_LIBRARY = re.compile(r"lib(cu|nv|nccl)")
_NVIDIAS_FUNCTION = re.compile(r"(__)?cu|nv(rtc|tx)|nccl")


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def _symbols(library: Path, which: str) -> dict[str, str]:
    """Returns the version of each, which is the name of its library, or empty."""
    names = (line.split()[-1] for line in _output("nm", "-D", which, library).splitlines())
    return {name: version for name, _, version in (each.partition("@") for each in names)}


def _make(mxnet: Path, runtime: Path, folder: Path) -> None:
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", _output("readelf", "-d", mxnet))
    libraries = list(filter(_NVIDIAS_LIBRARY.match, needed))
    if not libraries:
        raise SystemExit(f"{mxnet} is no CUDA build of MXNet")
    wanted, defined = _symbols(mxnet, "--undefined-only"), _symbols(runtime, "--defined-only")
    idle = [name for name in wanted if _NVIDIAS_FUNCTION.match(name) and name not in defined]

    folder.mkdir(parents=True, exist_ok=True)
    source, versions, stubs = folder / "idle.c", folder / "versions.map", folder / "libidle.so"
    source.write_text("".join(f"int {name}() {{ return 0; }}\n" for name in idle))
    # The loader wants each version to exist, but takes a function without one for any.
    versions.write_text("".join(f"{library} {{}};\n" for library in libraries))
    runtime = runtime.resolve()
    link = [f"-Wl,--version-script={versions},--no-as-needed,-rpath,{runtime.parent}", str(runtime)]
    _output(os.environ.get("CXX", "c++"), "-shared", "-fPIC", *link, "-xc", source, "-o", stubs)
    for library in libraries:
        (folder / library).unlink(missing_ok=True)
        (folder / library).symlink_to(stubs.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mxnet", type=Path, help="libmxnet.so")
    parser.add_argument("runtime", type=Path, help="libmxop_stub_runtime.so")
    parser.add_argument("folder", type=Path)
    _make(**vars(parser.parse_args()))
