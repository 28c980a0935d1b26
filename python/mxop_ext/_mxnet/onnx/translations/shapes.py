"""Operators that only move elements: reshaping, transposing, slicing and broadcasting."""

from __future__ import annotations

from ..node import END, Node, translates
from ..registered import run_registered


@translates("Reshape")
def _reshape(node: Node) -> str:
    """Of MXNet's codes, ONNX has only -1, and 0 where the axis stays in its place."""
    data, codes = node.inputs[0], list(node.options["shape"])
    node.refuse("target_shape")
    if min(codes) >= -1 and not node.options["reverse"]:
        return node.reshape(data, *codes)
    direction = -1 if node.options["reverse"] else 1
    codes, axes = codes[::direction], list(range(node.ranks[0]))[::direction]
    sizes: list[int | str] = []
    while codes:
        code = codes.pop(0)
        count = {-2: len(axes), -3: 2}.get(code, 1)
        taken, axes = axes[:count], axes[count:]
        if code in (0, -2):
            sizes += [node.sizes(data, [axis]) for axis in taken]
        elif code == -3:
            sizes.append(node.add("Mul", *(node.sizes(data, [axis]) for axis in taken)))
        elif code == -4:
            parts, codes = codes[:2], codes[2:]
            for part in parts:
                other = node.constant(max(parts))
                sizes.append(part if part > 0 else node.add("Div", node.sizes(data, taken), other))
        else:
            sizes.append(code)
    return node.reshape(data, *sizes[::direction])


@translates("transpose")
def _transpose(node: Node) -> str:
    rank = node.ranks[0]
    order = node.options["axes"] or reversed(range(rank))
    return node.transpose(node.inputs[0], [axis % rank for axis in order])


@translates("SwapAxis")
def _swap_axes(node: Node) -> str:
    return node.swap(node.inputs[0], node.ranks[0], node.options["dim1"], node.options["dim2"])


@translates("reverse", "SequenceReverse")
def _flip(node: Node) -> str | list[str]:
    if node.options.get("use_sequence_length"):
        return run_registered(node)
    axes = node.options["axis"] if node.operator == "reverse" else (0,)
    last, before_first = (node.constant([place] * len(axes)) for place in (-1, -END))
    return node.add("Slice", node.inputs[0], last, before_first, node.constant(axes), last)


@translates("slice")
def _slice(node: Node) -> str:
    begin, end = node.options["begin"], node.options["end"]
    steps = [step or 1 for step in [*node.options["step"], *[1] * len(begin)][: len(begin)]]
    starts = [(0 if s > 0 else -1) if b is None else b for b, s in zip(begin, steps)]
    ends = [(END if s > 0 else -END) if e is None else e for e, s in zip(end, steps)]
    arguments = (starts, ends, range(len(begin)), steps)
    return node.add("Slice", node.inputs[0], *map(node.constant, arguments))


@translates("slice_like")
def _slice_like(node: Node) -> str:
    axes = [axis % node.ranks[0] for axis in node.options["axes"] or range(node.ranks[0])]
    starts, ends = node.constant([0] * len(axes)), node.sizes(node.inputs[1], axes)
    return node.add("Slice", node.inputs[0], starts, ends, node.constant(axes))


@translates("SliceChannel", "_split_v2")
def _split(node: Node) -> list[str]:
    data, axis = node.inputs[0], node.options["axis"] % node.ranks[0]
    if count := node.options.get("num_outputs") or node.options["sections"]:
        if node.shapes[0][axis] % count:
            raise NotImplementedError(f"ONNX cannot split {node.shapes[0][axis]} into {count}")
        counted = {"num_outputs": count} if node.draft.opset >= 18 else {}
        parts = node.add_many(count, "Split", data, axis=axis, **counted)
    else:
        starts = node.options["indices"]
        parts = [node.part(data, axis, *ends) for ends in zip(starts, [*starts[1:], END])]
    squeezed = [axis] if node.options["squeeze_axis"] else []
    return [node.along("Squeeze", part, squeezed) for part in parts]


@translates("repeat")
def _repeat(node: Node) -> list[str]:
    axis = node.options["axis"]
    return run_registered(node, axis=axis and axis % node.ranks[0])


@translates("broadcast_to")
def _broadcast_to(node: Node) -> str:
    """For "as it is", MXNet has 0 and ONNX 1."""
    return node.add("Expand", node.inputs[0], node.vector(*(s or 1 for s in node.options["shape"])))


@translates("broadcast_axis")
def _broadcast_axis(node: Node) -> str:
    sizes = [1] * node.ranks[0]
    for axis, size in zip(node.options["axis"], node.options["size"]):
        sizes[axis] = size
    return node.add("Expand", node.inputs[0], node.constant(sizes))
