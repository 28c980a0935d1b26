"""Hooks into MXNet's ONNX exporter.

The hooks lie below ``export_model``, so they also serve a module that imported it earlier.
"""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import numpy as np

from .graph import Graph

# MXNet's translations are written for this set of operators, and most of them are invalid in the
# newest one, with which it would label the model. ONNX 1.8 brought the set and this file format.
_OPSET, _IR_VERSION = 13, 7
_MXNETS_GRAPH = "mxnet_converted_model"
_TYPES = [
    "bool",
    "float16",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


@functools.cache
def patch_onnx() -> None:
    """Lets ``mx.onnx.export_model`` export face models, for the rest of the process.

    It adds ``matmul``, ``batch_l2_norm_squared``, ``AmSoftmax`` and ``LSoftmax`` at inference, the
    heads' ``logits`` and every mode of ``L2Normalization``. It also mends what MXNet would export
    wrongly, such as ``PReLU`` and a ``BatchNorm`` with ``fix_gamma``. The models use ONNX's
    operator set 13, whichever version of onnx is installed. Later calls do nothing.

    Example:
        >>> import tempfile, onnx
        >>> mxop_ext.patch_onnx()
        >>> lengths = mxop_ext.batch_l2_norm_squared(mx.sym.var("x"))
        >>> with tempfile.NamedTemporaryFile() as file:
        ...     path = mx.onnx.export_model(lengths, {}, [(2, 3)], onnx_file_path=file.name)
        ...     print([node.op_type for node in onnx.load(path).graph.node])
        ['Flatten', 'ReduceSumSquare']
    """
    try:
        import onnx
    except ImportError:
        raise ImportError("patch_onnx needs ONNX: run `pip install onnx`") from None
    from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

    from .translations import TRANSLATIONS, mend_constants

    vars(onnx).setdefault("mapping", _type_tables(onnx.TensorProto))
    mend_constants()
    for operator, translation in TRANSLATIONS.items():
        MXNetGraph.register(operator, _OPSET)(translation)
    known = {name for table in MXNetGraph.registry_.values() for name in table}
    MXNetGraph.create_onnx_graph_proto = _prepared(MXNetGraph.create_onnx_graph_proto, known)

    versions: dict[str, Any] = {
        "opset_imports": [onnx.helper.make_opsetid("", _OPSET)],
        "ir_version": _IR_VERSION,
    }
    make_model: Callable[[Any], Any] = functools.partial(onnx.helper.make_model, **versions)
    _for_mxnets_graphs(onnx.helper, "make_model", make_model)
    _for_mxnets_graphs(
        onnx.checker, "check_graph", lambda graph: onnx.checker.check_model(make_model(graph))
    )


def _type_tables(tensor: Any) -> types.SimpleNamespace:
    """The two tables that MXNet reads from ``onnx.mapping``, which newer versions lack."""
    codes = {np.dtype(name): getattr(tensor, name.upper()) for name in _TYPES}
    codes |= {np.dtype("float32"): tensor.FLOAT, np.dtype("float64"): tensor.DOUBLE}
    return types.SimpleNamespace(
        NP_TYPE_TO_TENSOR_TYPE=codes,
        TENSOR_TYPE_TO_NP_TYPE={code: dtype for dtype, code in codes.items()},
    )


def _for_mxnets_graphs(module: Any, name: str, replacement: Callable[[Any], Any]) -> None:
    """Replaces one of ONNX's functions in the calls that MXNet makes, and in no others."""
    original = getattr(module, name)

    @functools.wraps(original)
    def choose(graph: Any, *others: Any, **options: Any) -> Any:
        if graph.name == _MXNETS_GRAPH and not others and not options:
            return replacement(graph)
        return original(graph, *others, **options)

    setattr(module, name, choose)


def _prepared(convert: Callable[..., Any], known: set[str]) -> Callable[..., Any]:
    @functools.wraps(convert)
    def prepare_and_convert(
        converter: Any, symbol: Any, params: Any, shapes: Any, dtypes: Any, **options: Any
    ) -> Any:
        graph = Graph(symbol, params, known)
        given = graph.inputs_for(shapes)
        graph.prepare(dict(zip(given, shapes)))
        open_shapes = options.get("dynamic_input_shapes")

        def of_data(values: Any) -> list[Any]:
            return [value for name, value in zip(given, values) if name not in graph.labels]

        options.update(
            opset_version=_OPSET, dynamic_input_shapes=open_shapes and of_data(open_shapes)
        )
        result = convert(
            converter, graph.symbol(), graph.params, of_data(shapes), of_data(dtypes), **options
        )
        if options.get("dynamic"):
            shapes = open_shapes or [[None] * len(shape) for shape in shapes]
        _declare_inputs(result, zip(given, dtypes, shapes))
        result.output.sort(key=lambda output: graph.place_of_output(output.name))
        return result

    return prepare_and_convert


def _declare_inputs(graph: Any, inputs: Any) -> None:
    """Leaves only the caller's inputs. MXNet adds each weight, which no runtime may then fold."""
    from onnx.helper import make_tensor_value_info

    del graph.input[:]
    graph.input.extend(make_tensor_value_info(*described) for described in inputs)
    read = {name for node in graph.node for name in node.input} | {o.name for o in graph.output}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in read:
            del graph.initializer[place]
