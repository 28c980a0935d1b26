"""Mutates calls and saved graphs. Any error is fine; a crash or a hang is not.

The first cases come from the records and from the operators' argument lists. A mutant is kept for
further mutation if it ends in a new way, which leads the search through the checks to the kernels.
To repeat a case that was printed, pass it to `run_call` or `run_graph`.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import faulthandler
import json
import os
import random
import re
import time
from typing import Any, Callable

import mxnet as mx
import numpy as np

import modes
import registry
from mxop_ext._mxnet.operators import operator_function
from records import RECORDS

from .workload import examples, memory_cap, outcome

Case = dict[str, Any]

HANG_SECONDS = 60
SIZES = [0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 33, 97]
TYPES = ["float32", "float64", "float16", "bfloat16", "int32", "int64", "int8", "uint8", "bool"]
FILLS = ["normal", "classes", 0, 1, -1, 0.5, 1e-42, 3e38, 2**31 - 1, -(2**31), "nan", "inf"]
INTEGERS = [-1, 0, *SIZES, 65536, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63), 2**64]
FLOATS = [-1, 0, 0.1, 0.5, 1, 1.35, 3.2, 64, 1e-45, 1e-320, 1e10, 1e38, 1e308, -1e308, "nan", "inf"]
WORDS = ["", " ", "None", "True", "False", "(1, 2)", "[]", "1x", "0x10", "%s%n", "é", "9" * 400]


def _option_value(rng: random.Random, kind: str) -> str:
    """Mostly one of the option's type, and mostly a modest one."""
    values: list[Any] = re.findall(r"'(\w+)'", kind)
    if rng.random() < 0.1:
        values = [*WORDS, *INTEGERS, *FLOATS]
    elif not values:
        by_type: dict[str, list[Any]] = {"int": INTEGERS, "flo": FLOATS, "boo": [True, False]}
        values = by_type.get(kind[:3], WORDS)
    return str(rng.choice(values))


def _mutate_options(rng: random.Random, operator: str, options: dict[str, str]) -> None:
    kinds = registry.arguments(operator.removeprefix("_backward_"))[1]
    name = rng.choice([*kinds, *kinds, *kinds, "typo", "__no_out_grad_0__", "__no_out_grad_1__"])
    if rng.random() < 0.1:
        options.pop(name, None)
    else:
        options[name] = _option_value(rng, kinds.get(name, ""))


def _mutate_arrays(rng: random.Random, arrays: list[Case], options: dict[str, str]) -> None:
    if not arrays:
        return
    array, choice = rng.choice(arrays), rng.randrange(7)
    shape = array["shape"]
    if choice <= 1 and shape:  # One size wherever it occurs, which tends to keep a call valid.
        old, new = rng.choice(shape), rng.choice(SIZES)
        for each in arrays:
            each["shape"] = [new if size == old else size for size in each["shape"]]
        options.update({name: str(new) for name, text in options.items() if text == str(old)})
    elif choice == 2:  # Drops, replaces or inserts an axis.
        axis, sizes = rng.randint(0, len(shape)), [*SIZES, *(s for a in arrays for s in a["shape"])]
        shape[axis : axis + rng.randint(0, 1)] = rng.sample(sizes, rng.randint(0, 1))
    elif choice == 3:
        old_type, new_type = array["type"], rng.choice(TYPES)
        for each in arrays:
            each["type"] = new_type if each["type"] == old_type else each["type"]
    elif choice == 4:
        array["type"] = rng.choice(TYPES)
    elif choice == 5:
        array["fill"] = rng.choice(FILLS)
    else:
        array["request"] = rng.choice(["write", "add", "null"])


def _make_array(description: Case) -> mx.nd.NDArray:
    shape, fill, rng = description["shape"], description["fill"], np.random.default_rng(0)
    values: Any
    if fill in ("normal", "classes"):
        values = rng.standard_normal(shape) if fill == "normal" else rng.integers(2, size=shape)
    else:
        values = np.full(shape, float(fill))
    with np.errstate(all="ignore"):
        if description["type"] == "bfloat16":
            bfloat16 = np.dtype([("bfloat16", np.uint16)])
            array = mx.nd.empty(shape, dtype=bfloat16)
            bits = (np.array(values, "float32").view("uint32") >> 16).astype("uint16")
            array._sync_copyfrom(np.asarray(bits).view(bfloat16))
        else:
            array = mx.np.array(np.asarray(values).astype(description["type"]), description["type"])
    array = array.as_nd_ndarray()
    if description["request"] != "null":
        array.attach_grad(description["request"])
    return array


def _differentiate(function: Callable[..., Any], case: Case) -> None:
    arrays = [_make_array(description) for description in case["arrays"]]
    with mx.autograd.record(train_mode=case["training"]):
        outputs = modes.as_list(function(*arrays))
    for output in outputs:
        output.wait_to_read()
    if any(description["request"] != "null" for description in case["arrays"]):
        outputs[case["head"] % len(outputs)].backward()


def run_call(case: Case) -> None:
    """Calls the operator imperatively, forward and backward."""
    function = operator_function(case["operator"], mx.nd.NDArray)
    with mx.np_shape(True):
        _differentiate(lambda *arrays: function(*arrays, **case["options"]), case)


def run_graph(case: Case) -> None:
    """Loads the graph, infers what it can, and runs it as a cached graph or in an executor."""
    with mx.np_shape(case["numpy"]):
        symbol = mx.sym.load_json(json.dumps(case["graph"]))
        symbol.infer_shape_partial()
        with contextlib.suppress(KeyError):  # MXNet's Python has no name for some type flags.
            symbol.infer_type_partial()
        mx.sym.load_json(symbol.tojson())
        by_name = {f"x{index}": array for index, array in enumerate(case["arrays"])}
        if not set(symbol.list_inputs()) <= set(by_name):  # An upgrade has added variables.
            raise mx.MXNetError("the case has no arrays for these")
        used = [by_name[name] for name in symbol.list_inputs()]
        if case["runner"] != "executor":
            cached = mx.nd.CachedOp(symbol, [("inline_limit", 0), (case["runner"], True)])
            _differentiate(cached, {**case, "arrays": used})
            return
        arguments = [by_name[name] for name in symbol.list_arguments()]
        arrays, grads = (list(map(_make_array, arguments)) for _ in range(2))
        states = [_make_array(by_name[name]) for name in symbol.list_auxiliary_states()]
        requests = [array["request"] for array in arguments]
        bound = symbol.bind(mx.cpu(), arrays, grads, requests, states)
        outputs = bound.forward(is_train=case["training"])
        if case["training"] and set(requests) - {"null"}:
            bound.backward(outputs)


def _call_for(symbol: mx.sym.Symbol, inputs: dict[str, tuple[Any, Any]]) -> Case:
    """Describes a graph of one operator, given each variable's shape and type."""
    *variables, node = json.loads(symbol.tojson())["nodes"]
    arrays = []
    for entry in node["inputs"]:
        shape, dtype = inputs[variables[entry[0]]["name"]]
        fill, request = ("normal", "write") if dtype.kind == "f" else ("classes", "null")
        arrays.append({"shape": list(shape), "type": dtype.name, "fill": fill, "request": request})
    options = node.get("attrs", {})
    return {
        "operator": node["op"],
        "options": options,
        "arrays": arrays,
        "training": True,
        "head": 0,
    }


def _guess_call(operator: str) -> Case:
    """For an operator without a record: 4 for every size that its own rules leave open."""
    required = {
        name: 4 for name, kind in registry.arguments(operator)[1].items() if "required" in kind
    }
    symbol, inputs = operator_function(operator, mx.sym.Symbol)(**required), {}
    with mx.np_shape(True):
        shapes, _, state_shapes = symbol.infer_shape_partial()
        types, _, state_types = symbol.infer_type_partial()
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    for name, shape, dtype in zip(names, shapes + state_shapes, types + state_types):
        sizes = [4 if size < 0 else size for size in shape or (4, 4)]
        inputs[name] = sizes, np.dtype("int32" if "label" in name else dtype or "float32")
    return _call_for(symbol, inputs)


def _first_calls() -> list[Case]:
    unrecorded = sorted(set(registry.operators()) - {record.operator for record in RECORDS})
    cases = [_guess_call(name) for name in unrecorded if name.startswith("_mxop")]
    for case in cases:  # Some of them have no gradient.
        for array in case["arrays"]:
            array["request"] = "null"
    for record, example in examples():
        arrays = record.inputs(example, "float32")
        inputs = {f"x{index}": (array.shape, array.dtype) for index, array in enumerate(arrays)}
        result = record.function(*map(mx.sym.var, inputs), **example.options)
        cases.append(_call_for(modes.as_list(result)[0], inputs))
    return cases


def _mutate_call(rng: random.Random, case: Case) -> None:
    choice = rng.random()
    if choice < 0.3:
        _mutate_options(rng, case["operator"], case["options"])
    elif choice < 0.9:
        _mutate_arrays(rng, case["arrays"], case["options"])
    elif choice < 0.92:
        case["arrays"] = case["arrays"][:-1]
    elif choice < 0.94 and len(case["arrays"]) < len(registry.arguments(case["operator"])[0]):
        case["arrays"] += copy.deepcopy(case["arrays"][-1:])
    else:
        case.update(training=rng.random() < 0.5, head=rng.randrange(4))


def _as_graph(call: Case) -> Case:
    count = len(call["arrays"])
    nodes: list[Case] = [{"op": "null", "name": f"x{i}", "inputs": []} for i in range(count)]
    inputs = [[index, 0, 0] for index in range(count)]
    nodes.append({"op": call["operator"], "name": "op", "attrs": call["options"], "inputs": inputs})
    graph = {
        "nodes": nodes,
        "arg_nodes": list(range(count)),
        "heads": [[count, 0, 0]],
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    kept = {key: call[key] for key in ("operator", "arrays", "training", "head")}
    return {**kept, "graph": graph, "numpy": True, "runner": "executor"}


def _lacks_a_state(node: Case) -> bool:
    """Returns whether the node's inputs end before its operator's last auxiliary state."""
    optional = sum(node["attrs"].get(name, "None") != "None" for name in ("momentum", "beta2"))
    needed = {"_mxop_follow": 1, "_mxop_update": 2 + optional}
    return len(node["inputs"]) < needed.get(node["op"], 0)


def _mutate_graph(rng: random.Random, case: Case) -> None:
    """Keeps each output's index in range, and each auxiliary state. MXNet crashes otherwise."""
    graph, choice = case["graph"], rng.randrange(12)
    before = copy.deepcopy(graph)
    *variables, node = graph["nodes"]
    if choice <= 1:
        _mutate_options(rng, node["op"], node["attrs"])
    elif choice <= 4:
        _mutate_arrays(rng, case["arrays"], node["attrs"])
    elif choice == 5 and variables:  # Drops, replaces or inserts an input.
        at, entry = rng.randint(0, len(node["inputs"])), [rng.randrange(len(variables)), 0, 0]
        node["inputs"][at : at + rng.randint(0, 1)] = [entry] * rng.randint(0, 1)
    elif choice == 6 and variables:
        shape = tuple(rng.choice([*SIZES, -1, 2**16, 2**31 - 2]) for _ in range(rng.randint(0, 4)))
        hint = rng.choice([{"__shape__": str(shape)}, {"__dtype__": str(rng.randint(-1, 13))}, {}])
        rng.choice(variables)["attrs"] = hint
    elif choice == 7:
        node["op"] = rng.choice(registry.operators())
        graph["heads"] = [[len(variables), 0, 0]]
        if rng.random() < 0.5:
            node["attrs"] = {}
    elif choice == 8:  # An old version makes MXNet upgrade the graph.
        graph["attrs"]["mxnet_version"][1] = rng.choice([800, 900, 904, 10000, 10901, 20000])
    elif choice == 9:  # Another of the outputs.
        with contextlib.suppress(mx.MXNetError):
            inner = mx.sym.load_json(json.dumps(graph)).get_internals()
            count = len(inner) - len(inner.list_inputs())
            graph["heads"] = [[len(variables), rng.randrange(max(count, 1)), 0]]
    else:
        runner = rng.choice(["executor", "static_alloc", "is_dynamic"])
        case.update(runner=runner, numpy=rng.random() < 0.7, training=rng.random() < 0.7)
    if _lacks_a_state(node):
        case["graph"] = before


def _search(
    first: list[Case],
    mutate: Callable[[random.Random, Case], None],
    run: Callable[[Case], None],
    seconds: int,
    seed: int,
) -> str:
    rng = random.Random(seed)
    kept: dict[str, dict[str, Case]] = collections.defaultdict(dict)
    tried: collections.Counter[str] = collections.Counter()
    accepted: collections.Counter[str] = collections.Counter()

    def attempt(case: Case) -> None:
        print(json.dumps(case), flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        with outcome() as errors:
            run(case)
        faulthandler.cancel_dump_traceback_later()
        assert "internal error" not in "".join(errors), errors
        tried[case["operator"]] += 1
        accepted[case["operator"]] += not errors
        if errors:
            ending = re.sub(r"[-\d]+|got .*", "", errors[0].splitlines()[-1])
        else:  # Many slots, so that valid calls are most of what gets mutated.
            ending = f"accepted {rng.randrange(200)}"
        kept[case["operator"]][ending] = case

    for case in first:
        attempt(case)
    deadline = time.monotonic() + seconds
    # Under ASan a setting caps the allocations instead.
    with contextlib.nullcontext() if "ASAN_OPTIONS" in os.environ else memory_cap(2 << 30):
        while time.monotonic() < deadline:
            case = copy.deepcopy(rng.choice(list(rng.choice(list(kept.values())).values())))
            for _ in range(rng.choice([1, 1, 2, 3])):
                mutate(rng, case)
            if all(np.prod(array["shape"], dtype=float) < 1e5 for array in case["arrays"]):
                attempt(case)
    never = [operator for operator in tried if not accepted[operator]]
    return (
        f"{sum(tried.values()):,} cases of {len(tried)} operators, of which "
        f"{sum(accepted.values()):,} ran and the rest were refused"
        + (f"; no valid call was found for {', '.join(never)}" if never else "")
    )


def calls(seconds: int, seed: int) -> str:
    """Fuzzes the attributes, shapes, types and values of imperative calls."""
    return _search(_first_calls(), _mutate_call, run_call, seconds, seed)


def saved_graphs(seconds: int, seed: int) -> str:
    """Fuzzes the same in symbol JSON, and also the node's operator, inputs and outputs."""
    return _search(list(map(_as_graph, _first_calls())), _mutate_graph, run_graph, seconds, seed)
