"""What pip and CMake are told of MXNet. tools/check_install.py has the real installs."""

import importlib.metadata
import json
import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOOKS = """
import build_backend, json, os, sys
settings = {"wheel.cmake": "false"}
requires = build_backend.get_requires_for_build_wheel(settings)
name = build_backend.prepare_metadata_for_build_wheel(sys.argv[1], settings)
build_backend.build_wheel(sys.argv[1], settings, f"{sys.argv[1]}/{name}")
print(json.dumps([requires, os.environ["MXOP_USERS_MXNET"]]))
"""
# As in pip's isolation, the build's own packages come through PYTHONPATH, MXNet among them.
PIP = """
import os, subprocess, sys
subprocess.run([sys.executable, *sys.argv[2:]], env={**os.environ, "PYTHONPATH": sys.argv[1]})
"""
RECORD = "mxnet/libmxnet.so,,\n"


@pytest.mark.parametrize(
    ("files", "planned", "package"),
    [
        ({}, True, None),
        ({"mxnet/left.pyc": "", "mxnet_addon-1.dist-info/RECORD": "addon.py,,"}, True, None),
        ({"mxnet/__init__.py": "", "mxnet_cu117-1.9.1.dist-info/RECORD": RECORD}, False, "mxnet"),
        ({"mxnet_cu117-1.9.1.dist-info/RECORD": RECORD}, False, None),
        ({"source/mxnet/__init__.py": "", "source.pth": "source"}, False, "source/mxnet"),
        ({"on_path/mxnet/__init__.py": ""}, False, "on_path/mxnet"),
    ],
    ids=["empty", "uninstalled", "cuda", "without-its-files", "from-source", "on-pythonpath"],
)
def test_the_users_mxnet_is_built_against_and_none_is_added_to_it(
    files, planned, package, tmp_path
):
    venv.create(tmp_path / "env", symlinks=True)
    [site] = tmp_path.glob("env/lib/*/site-packages")
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    hidden = ["pip-build-env-0/site", str(ROOT / "tools"), sysconfig.get_path("purelib")]
    command = [tmp_path / "env/bin/python", "-c", PIP, ":".join(hidden), "-c", HOOKS, tmp_path]
    environment = {**os.environ, "PYTHONPATH": str(site / "on_path")}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    requires, built_against = json.loads(printed.splitlines()[-1])
    assert built_against == (str(site / package) if package else "")
    assert any(line.startswith("mxnet==1.9.1") for line in requires) == (package is None)

    plan = importlib.metadata.PathDistribution(*tmp_path.glob("*.dist-info"))
    [wheel] = tmp_path.glob("*.whl")
    [folder] = [p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info")]
    declared = importlib.metadata.PathDistribution(folder).requires
    assert "pillow>=11" in declared
    assert not [line for line in declared if "mxnet" in line]
    assert plan.requires == declared + (["mxnet==1.9.1"] if planned else [])
