"""What pip is told of MXNet. tools/check_install.py has the installs, which need a compiler."""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOOKS = """
import build_backend, sys
settings = {"wheel.cmake": "false"}
name = build_backend.prepare_metadata_for_build_wheel(sys.argv[1], settings)
build_backend.build_wheel(sys.argv[1], settings, f"{sys.argv[1]}/{name}")
"""
RECORD = "mxnet/libmxnet.so,,\n"


@pytest.mark.parametrize(
    ("files", "planned"),
    [
        ({}, ["mxnet==1.9.1"]),
        ({"mxnet/left.pyc": "", "mxnet_addon-1.dist-info/RECORD": "addon.py,,"}, ["mxnet==1.9.1"]),
        ({"mxnet/__init__.py": "", "mxnet_cu117-1.9.1.dist-info/RECORD": RECORD}, []),
        ({"mxnet_cu117-1.9.1.dist-info/RECORD": RECORD}, []),
        ({"source/mxnet/__init__.py": "", "source.pth": "source"}, []),
    ],
    ids=["empty", "uninstalled", "cuda", "without-its-files", "from-source"],
)
def test_only_an_environment_without_mxnet_gets_one(files, planned, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    [site] = tmp_path.glob("env/lib/*/site-packages")
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    # As in pip's isolation, the build's own packages come through PYTHONPATH, MXNet among them.
    path = os.pathsep.join([str(ROOT / "tools"), sysconfig.get_path("purelib")])
    command = [tmp_path / "env/bin/python", "-c", HOOKS, tmp_path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": path}, check=True)

    plan = importlib.metadata.PathDistribution(*tmp_path.glob("*.dist-info"))
    [wheel] = tmp_path.glob("*.whl")
    [folder] = [p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info")]
    declared = importlib.metadata.PathDistribution(folder).requires
    assert "pillow>=11" in declared
    assert not [line for line in declared if "mxnet" in line]
    assert plan.requires == declared + planned
