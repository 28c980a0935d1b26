"""The rules of docs/dev/architecture.md that ruff cannot check."""

import ast
import importlib.util
import inspect
from pathlib import Path

import mxnet as mx
import pytest

import mxop_ext

PACKAGE, TESTS = Path(mxop_ext.__file__).parent, Path(__file__).parents[1]
# A module imports from its own folder and from those before it.
LAYERS = ["errors", "_checks", "_files", "_mxnet", "ops", "_mpi", "data", "deploy", "gluon"]
LAYERS += ["training", "distributed", "_command"]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports_of(tree, package=None):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def own_imports(name):
    package = f"mxop_ext.{name}".rpartition(".")[0]
    return [found.split(".") for found in imports_of(MODULES[name], package)]


def test_imports_run_downwards():
    upwards = [
        (name, ".".join(parts))
        for name in MODULES
        if (layer := name.split(".")[0]) in LAYERS
        for parts in own_imports(name)
        if parts[0] == "mxop_ext" and LAYERS.index(parts[1]) > LAYERS.index(layer)
    ]
    assert upwards == [("gluon.__init__", "mxop_ext.training.trainer.Trainer")]  # Users' name.


def test_other_folders_know_the_heads_by_their_public_names():
    for name in (name for name in MODULES if not name.startswith("gluon.")):
        for parts in own_imports(name):
            if parts[:2] == ["mxop_ext", "gluon"] and parts[2:]:
                assert parts[2] in mxop_ext.gluon.__all__, name


def test_only_one_folder_has_mxnets_private_names():
    """Those that a subclass inherits or overrides, that are imported, or that getattr is given."""
    kinds = [mx.gluon.Block, mx.gluon.HybridBlock, mx.gluon.Parameter, mx.gluon.Trainer]
    trees = [ast.parse(inspect.getsource(kind)) for kind in (*kinds, mx.init.Initializer)]

    def private_names(tree):
        fields = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.Constant: "value"}
        names = {
            getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields
        }
        return {n for n in names if isinstance(n, str) and n[:1] == "_" and n[1:2].isalpha()}

    mxnets = set().union(*map(private_names, trees))
    assert {"_reg_params", "_clear_cached_op", "_fresh_grad"} <= mxnets
    for name in (name for name in MODULES if name.startswith(("gluon", "training", "ops", "_mpi"))):
        assert private_names(MODULES[name]) & mxnets == set(), name
        for first, *others in own_imports(name):
            assert first != "mxnet" or not any(part.startswith("_") for part in others), name


@pytest.mark.parametrize("folder", ["python", "cuda"])
def test_no_test_imports_a_test_module(folder):
    for path in (TESTS / folder).rglob("*.py"):
        names = imports_of(ast.parse(path.read_text()), "tests")
        assert not [name for name in names if name.startswith("test_")], path
