"""MXNet's headers, which are all that the standalone host needs of it."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import find_mxnet

from .build import ROOT, BuildError, run

PREPARED = ROOT / "build/mxnet-include"


def _has_headers(folder: Path) -> bool:
    return (folder / "mshadow/tensor.h").is_file()


def _installed() -> list[Path]:
    """Returns the folders of headers of this Python's MXNet, if it has any."""
    package = find_mxnet.installed_package()
    with contextlib.suppress(find_mxnet.NotFoundError, FileNotFoundError):
        return find_mxnet.header_folders(package) if package else []
    return []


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
        sources = [find(given)] if given else _installed() or [_download(Path(folder))]
        # Not straight to its place: the source may be the last copy.
        copy = Path(folder) / "copy"
        for source in sources:
            for file in find_mxnet.HEADERS:
                if (source / file).is_file():
                    name = Path(file).parent
                    shutil.copytree(source / name, copy / name, dirs_exist_ok=True)
        shutil.rmtree(PREPARED, ignore_errors=True)
        return shutil.copytree(copy, PREPARED)


def find(given: Path | None) -> Path:
    """Returns the given folder, or else the prepared one, or else that of an installed MXNet."""
    if given:
        if _has_headers(given):
            return given.resolve()
        raise BuildError(f"--headers must be a copy of the folder mxnet/include, got {given}")
    if _has_headers(PREPARED):
        return PREPARED
    if installed := _installed():
        # The standalone build takes one folder, and a source tree may have several.
        return installed[0] if len(installed) == 1 else prepare(None)
    raise BuildError(
        "MXNet's headers are missing. Run `python tools/check_gpu.py --prepare` on a machine with "
        f"MXNet or a network, and bring {PREPARED.relative_to(ROOT)} along; or pass --headers DIR"
    )
