"""Finds the parts of an MXNet, be it a wheel or a source tree, and prints them as NAME=path.

It asks MXNet's own libinfo.py, so the build takes the library that `import mxnet` will load. It
never imports the package, which a CUDA build cannot do without a driver.
"""

from __future__ import annotations

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Any

# For each library of headers: one of its files, and where a source tree has it. A wheel has them
# all in include/. So does git, but as links, which a copy of the tree may have lost.
HEADERS = {
    "mxnet/base.h": "include",
    "dlpack/dlpack.h": "3rdparty/dlpack/include",
    "dmlc/base.h": "3rdparty/dmlc-core/include",
    "mshadow/tensor.h": "3rdparty/mshadow",
    "nnvm/node.h": "3rdparty/tvm/nnvm/include",
}
_NAME_THE_HEADERS = "Set MXNET_INCLUDE_PATH to the folder include of this MXNet's sources."


class NotFoundError(Exception):
    """A part of MXNet is missing. The message says where it was looked for."""


def installed_package() -> Path | None:
    """Returns the folder that `import mxnet` would import."""
    spec = importlib.util.find_spec("mxnet")
    # A folder that an uninstall has left behind has no origin.
    return Path(spec.origin).absolute().parent if spec and spec.origin else None


def _libinfo(package: Path) -> dict[str, Any]:
    return runpy.run_path(str(package / "libinfo.py"))


def _ask_libinfo(package: Path, function: str, cure: str) -> Any:
    try:
        return _libinfo(package)[function]()
    except RuntimeError as error:
        raise NotFoundError(f"{str(error).strip()}\n{cure}") from None


def _include(package: Path) -> Path:
    return Path(_ask_libinfo(package, "find_include_path", _NAME_THE_HEADERS)).resolve()


def _roots(package: Path) -> list[Path]:
    """The second is for headers that were installed away from the rest of the sources."""
    return [_include(package).parent, (package / "../..").resolve()]


def _folder_with(file: str, folders: list[Path]) -> Path:
    for folder in folders:
        if (folder / file).is_file():
            return folder
    tried = "\n".join(dict.fromkeys(str(folder / file) for folder in folders))
    raise NotFoundError(f"Cannot find MXNet's {file}. Looked for:\n{tried}\n{_NAME_THE_HEADERS}")


def library(package: Path) -> Path:
    """Returns libmxnet.so."""
    cure = "Set MXNET_LIBRARY_PATH to this MXNet's libmxnet.so."
    return Path(_ask_libinfo(package, "find_lib_path", cure)[0]).absolute()


def header_folders(package: Path) -> list[Path]:
    """Returns the folders for the compiler's search path."""
    include, roots = _include(package), _roots(package)
    found = (
        _folder_with(file, [include, *(root / place for root in roots)])
        for file, place in HEADERS.items()
    )
    return list(dict.fromkeys(found))


def entry_points(package: Path) -> Path:
    """Returns the source file that every plugin compiles."""
    file = "src/lib_api.cc"
    return _folder_with(file, [*_roots(package), package]) / file


def main() -> None:
    """Prints the parts, or exits with what is missing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", nargs="?", type=Path, help="default: this Python's mxnet")
    parser.add_argument("--package-only", action="store_true", help="print it, if there is one")
    arguments = parser.parse_args()
    package = arguments.package or installed_package()
    if package:
        print(f"MXNET_DIR={package}")
    if arguments.package_only:
        return
    if not package:
        sys.exit(
            f"MXNet was not found in {sys.executable}. Pass -DPython_EXECUTABLE=<a Python that has "
            "it> or -DMXNET_DIR=<the mxnet package>. If `pip list` shows no MXNet, run "
            '`pip install mxnet==1.9.1 "numpy<1.24"`, or the same with a CUDA build such as '
            "mxnet-cu117."
        )
    if not (package / "libinfo.py").is_file():
        sys.exit(f"{package} is not the folder of MXNet's Python package: it has no libinfo.py.")
    try:
        print(f"MXNET_LIBRARY={library(package)}")
        print(f"MXOP_HEADERS={';'.join(map(str, header_folders(package)))}")
        print(f"MXNET_LIB_API={entry_points(package)}")
    except NotFoundError as error:
        version = _libinfo(package)["__version__"]
        other = "" if version == "1.9.1" else " mxop_ext is made for MXNet 1.9.1."
        sys.exit(f"Cannot build against MXNet {version} in {package}.{other}\n{error}")


if __name__ == "__main__":
    main()
