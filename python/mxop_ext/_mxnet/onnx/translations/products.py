"""Matrix products."""

from __future__ import annotations

import numpy as np

from ..node import Node, translates


@translates("mxop_matmul")
def _matmul(node: Node) -> str:
    operands, added_axes = [], []
    sides = zip(node.inputs, node.dtypes, node.ranks, ("transa", "transb"), (-2, -1))
    for value, dtype, rank, flag, axis in sides:
        value = node.cast(value, node.dtype, of=dtype)
        if rank == 1:  # onnxruntime gives wrong values for a transposed batch times a vector.
            value = node.along("Unsqueeze", value, [axis])
            added_axes.append(axis)
        elif node.options[flag]:
            value = node.swap(value, rank)
        operands.append(value)
    product = node.add("MatMul", *operands)
    if added_axes:
        return node.along("Squeeze", product, added_axes)
    return node.swap(product, max(node.ranks)) if node.options["transout"] else product


@translates("AmSoftmax", "LSoftmax")
def _margin_layer(node: Node) -> str:
    return node.add("Gemm", *node.inputs[:2], transB=1)


@translates("batch_dot", "_linalg_gemm2")
def _batched_product(node: Node) -> str:
    rank, rows = node.ranks[0], node.options.get("axis", -2)
    order = [axis for axis in range(rank) if axis != rows % rank]
    order.insert(-1, rows % rank)
    operands = [
        node.transpose(value, [*order[:-2], *order[:-3:-1]] if node.options[flag] else order)
        for value, flag in zip(node.inputs, ("transpose_a", "transpose_b"))
    ]
    if node.dtype == np.float64:  # onnxruntime 1.16 has no MatMul after a Transpose for this type.
        product = node.add("Einsum", *operands, equation="...ij,...jk->...ik")
    else:
        product = node.add("MatMul", *operands)
    product = node.transpose(product, np.argsort(order).tolist())
    alpha = node.options.get("alpha", 1)
    return product if alpha == 1 else node.add("Mul", product, node.number(alpha))


@translates("dot")
def _dot(node: Node) -> str:
    """Sums over the last axis of one array and the first of the other, whatever their ranks."""
    (left, right), (left_rank, right_rank) = node.inputs, node.ranks
    if node.options["transpose_a"]:
        left = node.transpose(left, [*range(1, left_rank), 0])
    if node.options["transpose_b"]:
        right = node.transpose(right, [right_rank - 1, *range(right_rank - 1)])
    if right_rank == 1:  # As in _matmul.
        product = node.add("MatMul", left, node.along("Unsqueeze", right, [1]))
        return node.along("Squeeze", product, [-1])
    product = node.add("MatMul", left, node.add("Flatten", right) if right_rank > 2 else right)
    if right_rank == 2:
        return product
    return node.reshape(product, *[0] * (left_rank - 1), node.sizes(right, range(1, right_rank)))
