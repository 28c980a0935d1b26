"""Runs the examples in the docstrings, the README and the docs."""

import doctest
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import onnxruntime
import pytest

import mxop_ext
from face_sets import records_of, write_pairs, write_records

ROOT = Path(__file__).parents[2]
FOUND = pkgutil.walk_packages(mxop_ext.__path__, "mxop_ext.")
NAMES = ["mxop_ext", *(module.name for module in FOUND if "libmxop_ext" not in module.name)]
MODULES = [n for n in NAMES if ">>>" in Path(importlib.util.find_spec(n).origin).read_text()]
ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    module = importlib.import_module(name)
    results = doctest.testmod(module, extraglobs={"mx": mx, "mxop_ext": mxop_ext})
    assert results.attempted > results.failed == 0


@pytest.fixture
def _beside_a_data_set(tmp_path, monkeypatch):
    (folder := tmp_path / "faces_emore").mkdir()
    write_records(folder, records_of(np.arange(200) // 2, size=(32, 32)))
    write_pairs(folder / "lfw.bin", size=(32, 32))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_beside_a_data_set")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.usefixtures("_beside_a_data_set")
def test_the_whole_training_job_resumes_to_the_same_model():
    """In processes of their own, since amp.init cannot be undone."""
    page = (ROOT / "docs/training.md").read_text()
    script = "".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL))
    for full, small in {
        '"resnet50_v2", 512, 8': '"mobilenet0.25", 8, 2',
        "200_000, 2000": "6, 3",
    }.items():
        assert full in script
        script = script.replace(full, small)

    def run(output, last_line_of_loop=""):
        code = script.replace('"run"', repr(output))
        code = code.replace("mxop_ext.export_", f"{last_line_of_loop}\nmxop_ext.export_")
        code += "np.save(f'{OUTPUT}/x', backbone(mx.nd.ones((3, 3, 32, 32), devices[0])).asnumpy())"
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    whole = run("whole")
    assert re.fullmatch(r"step 6: loss [\d.]+, accuracy .* on 20 pairs", whole[-1])
    assert run("broken", "        raise SystemExit") + run("broken") == whole
    assert Path("broken/model.onnx").read_bytes() == Path("whole/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("whole/model.onnx")
    [got], rows = session.run(None, {"data": np.ones((3, 3, 32, 32), "f")}), np.load("whole/x.npy")
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(got / lengths, rows / lengths, atol=1e-5)


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in ALL_PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
