"""scikit-build-core's backend, which also has pip add MXNet to an environment that has none.

MXNet's builds have different names and the same files, so a requirement for one writes over any
other. A wheel therefore never names MXNet: it may be installed anywhere, from pip's cache too. Only
the metadata that pip asks for before it builds, and from which it plans this one install, does.

PEP 517 wants the two to be equal. An installer that goes by the wheel or by pyproject.toml alone
adds no MXNet, and `import mxop_ext` then says how to get one.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

from scikit_build_core import build

# With these, pip hides the environment from the build.
_ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")


def _missing_requirements() -> list[str]:
    """An installer that builds in a virtual environment shows only that one, which has MXNet."""
    environment = {name: value for name, value in os.environ.items() if name not in _ISOLATION}
    probe = [sys.executable, str(Path(__file__).with_name("missing_mxnet.py"))]
    printed = subprocess.check_output(probe, env=environment, text=True)
    return [line for line in printed.splitlines() if line.startswith("mxnet==")]


def _adding_mxnet(prepare: Callable[..., str]) -> Callable[..., str]:
    def hook(metadata_directory: str, config_settings: Any = None) -> str:
        name = prepare(metadata_directory, config_settings)
        path = Path(metadata_directory, name, "METADATA")
        fields, _, description = path.read_bytes().partition(b"\n\n")
        added = "".join(f"\nRequires-Dist: {missing}" for missing in _missing_requirements())
        path.write_bytes(fields + added.encode() + b"\n\n" + description)
        return name

    return hook


def _with_own_metadata(make: Callable[..., str]) -> Callable[..., str]:
    def hook(
        wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
    ) -> str:
        return make(wheel_directory, config_settings)

    return hook


prepare_metadata_for_build_wheel = _adding_mxnet(build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _adding_mxnet(build.prepare_metadata_for_build_editable)
build_wheel = _with_own_metadata(build.build_wheel)
build_editable = _with_own_metadata(build.build_editable)
build_sdist = build.build_sdist
get_requires_for_build_wheel = build.get_requires_for_build_wheel
get_requires_for_build_editable = build.get_requires_for_build_editable
get_requires_for_build_sdist = build.get_requires_for_build_sdist
