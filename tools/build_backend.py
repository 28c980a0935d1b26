"""scikit-build-core's backend, which builds against the user's MXNet, or has pip add one.

The plugin loads only into the MXNet that it was built for, so the build looks past pip's isolation.
Only where it sees no MXNet does it take the CPU wheel. An installer that builds in a virtual
environment of its own shows none.

MXNet's builds have different names and the same files, so a requirement for one writes over any
other. A wheel therefore never names MXNet: it may be installed anywhere, from pip's cache too. Only
the metadata that pip asks for before it builds, and from which it plans this one install, does.

PEP 517 wants the two to be equal. An installer that goes by the wheel or by pyproject.toml alone
adds no MXNet, and `import mxop_ext` then says how to get one.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

from scikit_build_core import build

# With these, pip hides the environment from the build.
_ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")
# Without the marker, pip on Python 3.13 would fail at compiling NumPy 1 before it reached the
# message in pyproject.toml.
_MXNET_TO_BUILD_AGAINST = "mxnet==1.9.1; python_version < '3.13'"


def _users_environment() -> dict[str, str]:
    """Returns the variables as they were before pip isolated the build."""
    if "pip-build-env-" not in os.environ.get("PYTHONPATH", ""):
        return dict(os.environ)
    environment = {name: value for name, value in os.environ.items() if name not in _ISOLATION}
    # An MXNet built from source may be on PYTHONPATH alone. pip has written over that variable, and
    # the user's value is left only among those that pip itself was started with.
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0"):
            name, _, value = os.fsdecode(entry).partition("=")
            if name in _ISOLATION:
                environment[name] = value
    return environment


def _probe(script: str, *arguments: str) -> list[str]:
    """Returns the lines that a script prints in the user's environment, among any of its hooks'."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    return subprocess.check_output(command, env=_users_environment(), text=True).splitlines()


def _missing_requirements() -> list[str]:
    return [line for line in _probe("missing_mxnet.py") if line.startswith("mxnet==")]


def _users_mxnet() -> str:
    """Returns the package's folder, or nothing."""
    lines = (line.partition("=") for line in _probe("find_mxnet.py", "--package-only"))
    return next((value for name, _, value in lines if name == "MXNET_DIR"), "")


def _requiring_mxnet(get_requires: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def hook(config_settings: Any = None) -> list[str]:
        return get_requires(config_settings) + ([] if _users_mxnet() else [_MXNET_TO_BUILD_AGAINST])

    return hook


def _adding_mxnet(prepare: Callable[..., str]) -> Callable[..., str]:
    def hook(metadata_directory: str, config_settings: Any = None) -> str:
        name = prepare(metadata_directory, config_settings)
        path = Path(metadata_directory, name, "METADATA")
        fields, _, description = path.read_bytes().partition(b"\n\n")
        added = "".join(f"\nRequires-Dist: {missing}" for missing in _missing_requirements())
        path.write_bytes(fields + added.encode() + b"\n\n" + description)
        return name

    return hook


def _against_users_mxnet(make: Callable[..., str]) -> Callable[..., str]:
    def hook(
        wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
    ) -> str:
        os.environ["MXOP_USERS_MXNET"] = _users_mxnet()  # For cmake/MXNetHost.cmake.
        return make(wheel_directory, config_settings)  # Not with the metadata that names MXNet.

    return hook


prepare_metadata_for_build_wheel = _adding_mxnet(build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _adding_mxnet(build.prepare_metadata_for_build_editable)
build_wheel = _against_users_mxnet(build.build_wheel)
build_editable = _against_users_mxnet(build.build_editable)
build_sdist = build.build_sdist
get_requires_for_build_wheel = _requiring_mxnet(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _requiring_mxnet(build.get_requires_for_build_editable)
get_requires_for_build_sdist = build.get_requires_for_build_sdist
