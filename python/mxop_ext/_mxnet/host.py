"""Checks that MXNet can be imported, and names the cure if not. Importing this runs the checks."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
import warnings
from pathlib import Path

_NUMPY = '"numpy<1.24"' if sys.version_info < (3, 12) else '"numpy<2"'


def _distributions(site: Path) -> dict[str, str]:
    """Returns the name and version of each distribution that put a libmxnet.so into this folder."""
    found = map(importlib.metadata.PathDistribution, sorted(site.glob("mxnet*.dist-info")))
    return {
        distribution.metadata["Name"]: distribution.version
        for distribution in found
        if "mxnet/libmxnet.so," in (distribution.read_text("RECORD") or "")
    }


def _cure() -> str:
    """Says how to get MXNet, without putting the CPU wheel over what is left of a CUDA build."""
    left = sorted(item for folder in sys.path for item in _distributions(Path(folder)).items())
    if not left:
        return (
            f"As pip lists no MXNet, run `pip install mxnet==1.9.1 {_NUMPY}`, or the same with a "
            "CUDA build such as mxnet-cu117."
        )
    name, version = left[-1]  # The plain name sorts first.
    return (
        f"{name} has lost its files. Run `pip install --force-reinstall {name}=={version} "
        f"{_NUMPY}`."
    )


def _check_mxnet() -> None:
    spec = importlib.util.find_spec("mxnet")
    # Uninstalling one of two distributions leaves a folder without __init__.py, and so no origin.
    if spec is None or spec.origin is None:
        raise ImportError(f"mxop_ext: MXNet is not installed for {sys.executable}. {_cure()}")
    distributions = _distributions(Path(spec.origin).parents[1])
    # Not an error: the last one installed often works, and the library checks its host itself.
    if len(distributions) > 1:
        listed = " and ".join(f"{name} {version}" for name, version in distributions.items())
        warnings.warn(
            f"mxop_ext: {listed} are installed over each other, so their files are mixed. Run "
            f"`pip uninstall {' '.join(distributions)}`, then install only the one that you want.",
            RuntimeWarning,
            stacklevel=1,
        )


def _prepare_import() -> None:
    import numpy

    if int(numpy.__version__.split(".")[0]) >= 2:
        raise ImportError(
            f"mxop_ext: MXNet needs NumPy 1, got {numpy.__version__}. Run `pip install {_NUMPY}`."
        )
    if numpy.lib.NumpyVersion(numpy.__version__) >= "1.24.0":
        vars(numpy).setdefault("bool", bool)  # MXNet uses the alias, which that version removed.
    if sys.version_info >= (3, 12) and importlib.util.find_spec("distutils") is None:
        raise ImportError(
            "mxop_ext: MXNet needs distutils, which Python 3.12 no longer has. Run `pip install "
            "setuptools`."
        )


_check_mxnet()
if "mxnet" not in sys.modules:
    _prepare_import()
