"""MXNet's headers, which are all that the standalone host needs of it."""

from __future__ import annotations

import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from .build import ROOT, BuildError, package_folders, run

PREPARED = ROOT / "build/mxnet-include"


def _first_with_headers(folders: list[Path]) -> Path | None:
    return next((f.resolve() for f in folders if (f / "mshadow/tensor.h").is_file()), None)


def _installed() -> list[Path]:
    return [package / "include" for package in package_folders("mxnet")]


def _download(folder: Path) -> Path:
    # pip fetches the wheel whether or not it would run here.
    wanted = ["--only-binary=:all:", "--platform=manylinux2014_x86_64", "mxnet==1.9.1"]
    run(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"-d{folder}", *wanted)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith("mxnet/include/")])
    return folder / "mxnet/include"


def prepare(given: Path | None) -> Path:
    """Copies the headers to where find() looks: the given ones, MXNet's, or those of its wheel."""
    with tempfile.TemporaryDirectory() as folder:
        source = find(given) if given else _first_with_headers(_installed())
        # The source may be the last copy.
        copy = shutil.copytree(source or _download(Path(folder)), Path(folder) / "copy")
        shutil.rmtree(PREPARED, ignore_errors=True)
        return shutil.copytree(copy, PREPARED)


def find(given: Path | None) -> Path:
    """Returns the given folder, or else the prepared one, or else that of an installed MXNet."""
    if found := _first_with_headers([given] if given else [PREPARED, *_installed()]):
        return found
    if given:
        raise BuildError(f"--headers must be a copy of the folder mxnet/include, got {given}")
    raise BuildError(
        "MXNet's headers are missing. Run `python tools/check_gpu.py --prepare` on a machine with "
        f"MXNet or a network, and bring {PREPARED.relative_to(ROOT)} along; or pass --headers DIR"
    )
