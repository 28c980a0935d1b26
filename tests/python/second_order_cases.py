"""Calls of MXNet's own operators that get a second order."""

import functools
from dataclasses import dataclass
from typing import Callable, Optional

import mxnet as mx
import numpy as np


@dataclass
class Case:
    """`function(F, *inputs)`, with inputs of these shapes from (low, high)."""

    function: Callable
    shapes: tuple
    low: float = -2
    high: float = 2
    numpy: bool = False
    # The same function from other operators, where MXNet's always computes in float32.
    reference: Optional[Callable] = None
    # Or its gradients are at most quadratic in each element, so a long step in float32 is exact.
    is_polynomial: bool = False
    types: tuple = ("float64", "float32")
    training: bool = True


CASES = {}


def add(name, function, *shapes, **settings):
    assert name not in CASES
    CASES[name] = Case(function, shapes or ((2, 3),), **settings)


def call(operator, *shapes, low=-2, high=2, **options):
    """A case that is one operator, by its name in mx.nd or, after "np.", in mx.np."""
    numpy = operator.startswith("np.")

    def function(F, *inputs):
        return functools.reduce(getattr, operator.split("."), F)(*inputs, **options)

    name = f"{operator} {shapes} {options}".replace("'", "")
    add(name, function, *shapes, low=low, high=high, numpy=numpy)


def constant(F, values, like):
    """An array without a gradient, in a graph too."""
    values = np.asarray(values)
    zero = F.BlockGrad(F.sum(like)) * 0
    return F.concat(*[zero + float(v) for v in values.flat], dim=0).reshape(values.shape)


POSITIVE = {"low": 0.5, "high": 2}
WITHIN_ONE = {"low": -0.8, "high": 0.8}

# Functions of one array. MXNet claims a second order for most of these.
for name in [
    "abs",
    "arcsinh",
    "arctan",
    "cos",
    "cosh",
    "degrees",
    "erf",
    "exp",
    "expm1",
    "hard_sigmoid",
    "identity",
    "negative",
    "radians",
    "relu",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softsign",
    "square",
    "tanh",
]:
    call(name)
for name in ["cbrt", "log", "log10", "log1p", "log2", "rcbrt", "reciprocal", "rsqrt", "sqrt"]:
    call(name, **POSITIVE)
for name in ["arccos", "arcsin", "arctanh", "tan"]:
    call(name, **WITHIN_ONE)
for name in ["cbrt", "rcbrt", "reciprocal"]:
    call(name, (3,), low=-2, high=-0.5)
call("arccosh", low=1.5, high=3)
call("clip", (3, 4), a_min=-1, a_max=0.5)
call("smooth_l1", (3, 4), scalar=0.875)
call("contrib.div_sqrt_dim")
add("cast", lambda F, x: F.cast(F.cast(x, "float64") ** 3, "float64"), types=("float64",))

# Arithmetic
WITH_NUMBERS = {
    "x + c": lambda M, x: 1.5 + x,
    "x - c": lambda M, x: x - 1.5,
    "c - x": lambda M, x: 1.5 - x,
    "-x": lambda M, x: -x,
    "x * c": lambda M, x: x * -0.3,
    "x / c": lambda M, x: x / 3,
    "c / x": lambda M, x: 3 / x,
    "x % c": lambda M, x: x % 0.75,
    "x ** 2": lambda M, x: (x - 1) ** 2,
    "x ** 1": lambda M, x: x**1,
    "x ** c": lambda M, x: x**-1.5,
    "c ** x": lambda M, x: M.power(1.7, x),
    "maximum(x, c)": lambda M, x: M.maximum(x, 1.25),
    "minimum(c, x)": lambda M, x: M.minimum(1.25, x),
    "x * x": lambda M, x: x * x,
    "x / (x + 1)": lambda M, x: x / (x + 1),
    "x ** x": lambda M, x: x**x,
}
for name, function in WITH_NUMBERS.items():
    add(name, function, **POSITIVE)
    add(f"np {name}", lambda F, x, f=function: f(F.np, x), numpy=True, **POSITIVE)
for name in [
    "elemwise_add",
    "elemwise_sub",
    "elemwise_mul",
    "elemwise_div",
    "power",
    "maximum",
    "minimum",
]:
    call(name, (2, 3), (2, 3), **POSITIVE)
for shapes in [((2, 3), (2, 3)), ((2, 1, 3), (1, 2, 1)), ((3,), (2, 3)), ((1, 3), (3,))]:
    for name in ["add", "sub", "mul", "div", "power", "maximum", "minimum"]:
        call(f"broadcast_{name}", *shapes, **POSITIVE)
for shapes in [((2, 1, 3), (2, 1)), ((), (3,)), ((2,), ()), ((), ())]:
    for name in ["add", "subtract", "multiply", "true_divide", "power", "maximum", "minimum"]:
        call(f"np.{name}", *shapes, **POSITIVE)
for name in ["abs", "exp", "log", "sqrt", "square", "tanh"]:
    call(f"np.{name}", **POSITIVE)
call("np.clip", (3, 4), a_min=-1, a_max=0.5)
call("add_n", (3,), (3,), (3,))
add("where", lambda F, a, b: F.where(a > b, a * a, b), (2, 3), (2, 3))
add("where by rows", lambda F, a, b: F.where(constant(F, [1, 0], a), a, b), (2, 3), (2, 3))
add("np.where", lambda F, a, b: F.np.where(a > 0, a, b), (2, 3), (2, 1), numpy=True)
add("np.where(_, x, c)", lambda F, x: F.np.where(x > 0, x, 2.0), numpy=True)
add("np.where(_, c, x)", lambda F, x: F.np.where(x > 0, 2.0, x), numpy=True)
for name, order in [("x, c", 1), ("c, x", -1)]:
    add(
        f"np.where(wider, {name})",
        lambda F, x, y, o=order: F.np.where(y > 0, *[x, 2.0][::o]) * y,
        *[(3,), (2, 3)],
        numpy=True,
    )
# MXNet adds up eight gradients or more in another way.
add("ten uses", lambda F, x, w: sum(F.dot(F.sin(x * k / 4), w) for k in range(10)), (2, 2), (2, 2))

# Reductions
for options in [{}, {"axis": 1}, {"axis": (0, -1), "keepdims": True}]:
    for name in ["sum", "mean", "max", "min", "prod"]:
        call(name, (2, 3, 2), **options, **POSITIVE)
        call(f"np.{name}", (2, 3, 2), **options, **POSITIVE)
    call("np.var", (2, 3, 2), **options)
    call("np.std", (2, 3, 2), ddof=1, **options)
    for order in (1, 2):
        call("norm", (2, 3, 2), ord=order, **options)
# relu makes zeros of the negative inputs, which small steps keep: none, one or more in a row.
add("norm of zeros", lambda F, x: F.norm(F.relu(x), axis=1), (8, 2))
add("root of zeros", lambda F, x: F.sum(F.relu(x) ** 2, axis=1).sqrt(), (8, 2))
add("np.std of zeros", lambda F, x: F.npx.relu(x).std(axis=1), (8, 2), numpy=True)
for order in (None, 1.5, 3):
    add(
        f"np.linalg.norm {order} of zeros",
        lambda F, x, o=order: F.np.linalg.norm(x * F.npx.relu(x.sum(1, keepdims=True)), o, axis=1),
        (8, 2),
        numpy=True,
    )
for name in ["sum", "mean", "max", "prod"]:
    call(name, (2, 3, 2), axis=1, exclude=True, **POSITIVE)
for options in [{}, {"axis": -1}, {"axis": 0, "ord": 3}, {"axis": 1, "ord": 1}, {"axis": (0, 2)}]:
    call("np.linalg.norm", (2, 3, 2), **options)
call("np.linalg.norm", (2, 3), ord="fro")
add("np.linalg.norm 0", lambda F, x: F.np.linalg.norm(x, 0) * x, (3,), numpy=True)
add("relu(x) ** 1.5", lambda F, x: F.relu(x) ** 1.5)
call("np.linalg.norm", (3,), ord=2, keepdims=True)
call("np.cumsum", axis=1)
call("np.trace", (3, 3))
for name in ["softmax", "log_softmax", "softmin"]:
    call(name, (2, 4))
    call(name, (2, 3, 2), axis=1, temperature=0.5)
add(
    "softmax with lengths",
    lambda F, x: F.softmax(x, F.cast(constant(F, [2, 4], x), "int32"), use_length=True),
    (2, 4),
)

# Shapes and indices
call("reshape", (2, 3, 2), shape=(0, -1))
call("flatten", (2, 3, 2))
call("expand_dims", axis=1)
call("squeeze", (2, 1, 3))
add("reshape_like", lambda F, x: F.reshape_like(x, x.transpose()))
call("transpose", (2, 3, 2), axes=(1, 2, 0))
call("swapaxes", (2, 3, 4), dim1=2, dim2=1)
call("broadcast_to", (2, 1), shape=(2, 3))
add("broadcast_like", lambda F, x: F.broadcast_like(x, F.tile(x, (1, 3))), (2, 1))
call("concat", (2, 1), (2, 3), (2, 2))
call("concat", (1, 2, 2, 2), (2, 2, 2, 2), dim=0)
call("stack", (2, 3), (2, 3), axis=1)
call("split", (2, 6), num_outputs=3)
call("split", (2, 3), num_outputs=2, axis=0, squeeze_axis=True)
call("split_v2", (2, 5), indices_or_sections=(1, 3), axis=1)
call("slice", (4, 5), begin=(None, 4), end=(3, 0), step=(2, -2))
call("slice_axis", (3, 4), axis=-1, begin=1, end=None)
call("slice_like", (3, 4), (2, 2), axes=(1,))
call("reverse", axis=1)
call("tile", reps=(2, 1, 2))
call("repeat", repeats=2, axis=0)
call("depth_to_space", (1, 4, 1, 2), block_size=2)
call("space_to_depth", (1, 1, 2, 4), block_size=2)
for mode in ("constant", "edge", "reflect"):
    call("pad", (1, 2, 3, 4), mode=mode, pad_width=(0, 0, 0, 0, 2, 0, 1, 2), constant_value=1.5)
add("one part of a split", lambda F, x: F.split(x, 3)[1], (2, 6))
add("pick", lambda F, x: F.pick(x, constant(F, [2, 0], x)))
add("pick by columns", lambda F, x: F.pick(x, constant(F, [1, 0, 3], x), 0, True, "wrap"))
add("take", lambda F, x: F.take(x, constant(F, [[2, 0], [2, 1]], x), axis=1))
add("gather_nd", lambda F, x: F.gather_nd(x, constant(F, [[1, 0, 1], [2, 1, 2]], x)))
add("scatter_nd", lambda F, x: F.scatter_nd(x, constant(F, [[1, 0], [2, 1]], x), (2, 3)), (2,))
add(
    "Embedding",
    lambda F, w: F.Embedding(constant(F, [1, 0, 1], w), w, 2, 3),
    reference=lambda F, w: F.take(w, constant(F, [1, 0, 1], w)),
    types=("float32",),
)
call("np.reshape", (1, 1), newshape=())
call("np.transpose", (2, 3, 2), axes=(1, 2, 0))
call("np.squeeze", (2, 1, 3))
call("np.broadcast_to", (3,), shape=(2, 3))
call("np.moveaxis", (2, 3, 2), source=0, destination=2)
call("np.roll", shift=1, axis=1)
call("np.rot90")
call("np.rot90", (2, 3, 2), k=-2, axes=(2, 1))
call("np.flip", axis=1)
call("np.append", (2, 2), (1, 3))
for name in ["hstack", "vstack", "dstack", "column_stack"]:
    for shape in [(3,), (2, 3)]:
        add(
            f"np.{name} {shape}",
            lambda F, *x, n=name: getattr(F.np, n)(x),
            shape,
            shape,
            numpy=True,
        )
for name in ["atleast_1d", "atleast_2d", "atleast_3d"]:
    call(f"np.{name}", (), (2,))
add("np.concatenate", lambda F, a, b: F.np.concatenate([a, b], -1), (2, 1), (2, 2), numpy=True)
add("np.stack", lambda F, a, b: F.np.stack([a, b]), (2,), (2,), numpy=True)
add("np.split", lambda F, x: list(F.np.split(x, 2, axis=1)), (2, 4), numpy=True)

# Products
for flags in [{}, {"transpose_a": True}, {"transpose_b": True}]:
    call("dot", (3, 3), (3, 3), **flags)
    call("batch_dot", (2, 2, 2), (2, 2, 2), **flags)
call("dot", (3,), (3,))
call("dot", (2, 2, 3), (3, 2))
call("linalg.gemm2", (2, 3, 2), (2, 3, 1), transpose_a=True, alpha=0.5)
call("np.dot", (2, 3), (3,))
call("np.matmul", (2, 2, 3), (3, 2))
call("np.matmul", (1, 2, 1, 2), (2, 2, 2, 1))
call("np.matmul", (2, 1, 1, 2), (2, 3, 2, 1))
call("np.tensordot", (2, 3), (3, 2), axes=1)
call("np.tensordot", (2, 3), (2, 2), axes=((0,), (1,)))

# Layers
call("FullyConnected", (3, 2, 2), (2, 4), (2,), num_hidden=2)
call("FullyConnected", (3, 2, 3), (4, 3), (4,), num_hidden=4, flatten=False)
call("FullyConnected", (3, 4), (2, 4), num_hidden=2, no_bias=True)
for data, kernel, options in [
    ((2, 3, 5), (2,), {"stride": (2,), "pad": (1,)}),
    ((2, 2, 5), (2,), {"dilate": (2,), "num_group": 2}),
    ((2, 3, 3, 2), (1, 1), {"no_bias": True}),
    ((1, 2, 5, 4), (3, 2), {"stride": (2, 1), "pad": (1, 0)}),
    ((1, 4, 4, 3), (2, 2), {"dilate": (2, 1), "num_group": 2}),
    ((1, 2, 3, 2, 3), (2, 1, 2), {"stride": (1, 1, 2), "pad": (0, 0, 1)}),
    ((1, 2, 3, 2, 2), (2, 1, 2), {"dilate": (2, 1, 1), "num_group": 2}),
]:
    options = {"kernel": kernel, "num_filter": 2, "no_bias": False, **options}
    groups, bias = options.get("num_group", 1), [] if options["no_bias"] else [(2,)]
    call("Convolution", data, (2, data[1] // groups, *kernel), *bias, **options)
    if len(kernel) < 3:
        call("Deconvolution", data, (data[1], 2 // groups, *kernel), *bias, **options)
for groups in (1, 2):  # MXNet has these only through oneDNN, and without dilation.
    options = {"kernel": (2, 1, 2), "stride": (1, 1, 2), "num_filter": 2, "num_group": groups}
    add(
        f"Deconvolution of volumes in {groups} groups",
        lambda F, *inputs, o=options: F.Deconvolution(*inputs, no_bias=False, **o),
        *[(1, 2, 2, 2, 2), (2, 2 // groups, 2, 1, 2), (2,)],
        types=("float32",),
        is_polynomial=True,
    )
call(
    "Deconvolution",
    (1, 2, 3, 3),
    (2, 1, 3, 3),
    kernel=(3, 3),
    num_filter=1,
    stride=(2, 2),
    adj=(1, 1),
)
for kind in ("max", "avg"):
    for data, options in [
        ((2, 2, 7), {"kernel": (3,), "stride": (2,), "pad": (1,)}),
        ((1, 2, 4, 4), {"kernel": (2, 2), "stride": (2, 2)}),
        ((1, 2, 5, 4), {"kernel": (3, 2), "pad": (1, 0), "count_include_pad": False}),
        ((1, 2, 6, 5), {"kernel": (3, 3), "stride": (2, 2), "pooling_convention": "full"}),
        ((1, 5, 4, 2), {"kernel": (3, 2), "stride": (2, 1), "layout": "NHWC"}),
        ((1, 1, 3, 3, 4), {"kernel": (2, 2, 2), "stride": (1, 2, 2)}),
        ((2, 2, 3, 3), {"kernel": (1, 1), "global_pool": True}),
    ]:
        call("Pooling", data, pool_type=kind, **options)
call("Pooling", (1, 2, 4, 4), pool_type="sum", kernel=(2, 2))
call("UpSampling", (1, 2, 2, 2), scale=2, sample_type="nearest")
call("contrib.AdaptiveAvgPooling2D", (1, 2, 4, 3), output_size=2)
call("contrib.BilinearResize2D", (1, 1, 2, 3), height=3, width=4)
for kind in ["relu", "sigmoid", "tanh", "softrelu", "softsign"]:
    call("Activation", (2, 2, 2, 2), act_type=kind)
call("LeakyReLU", (2, 2, 2, 2), act_type="elu", slope=0.75)
add(
    "LeakyReLU",
    lambda F, x: F.LeakyReLU(x, slope=0.25),
    (2, 2, 2, 2),
    reference=lambda F, x: F.maximum(x, x / 4),
    types=("float32",),
)
add(
    "selu",
    lambda F, x: F.LeakyReLU(x, act_type="selu"),
    reference=lambda F, x: 1.0507009873554805
    * (F.relu(x) + 1.6732632423543772 * F.expm1(-F.relu(-x))),
    types=("float32",),
)
add(
    "gelu",
    lambda F, x: F.LeakyReLU(x, act_type="gelu"),
    reference=lambda F, x: x * (1 + F.erf(x / 2**0.5)) / 2,
    types=("float32",),
)
for data, slopes, spread in [((2, 3, 2), (3,), (3, 1)), ((2, 3), (1,), (1,)), ((4,), (4,), (4,))]:
    add(
        f"PReLU {data} {slopes}",
        lambda F, x, a: F.LeakyReLU(x, a, act_type="prelu"),
        data,
        slopes,
        reference=lambda F, x, a, s=spread: F.relu(x) - F.relu(-x) * a.reshape(s),
        types=("float32",),
    )

# Normalisations
for mode in ("instance", "channel", "spatial"):
    call("L2Normalization", (2, 3, 2), mode=mode, eps=0.125)
call("L2Normalization")
call("LayerNorm", (2, 2, 4), (4,), (4,))
call("LayerNorm", (2, 4, 2), (4,), (4,), axis=1, eps=0.125)
call("GroupNorm", (2, 4, 3), (2,), (2,), num_groups=2)


def batch_norm(F, x, gamma, beta, **options):
    # Symbols take only variables as moving statistics, so these cases do not hybridize.
    mean = mx.nd.array([0.5, -0.25, 0], dtype=x.dtype)
    return F.BatchNorm(x, gamma, beta, mean, mean + 1, **options)


for data, options in [
    ((2, 3, 2, 2), {"fix_gamma": False}),
    ((4, 3), {"fix_gamma": False, "eps": 0.125}),
    ((2, 2, 3), {"fix_gamma": False, "axis": -1}),
    ((2, 3, 2), {}),
    ((2, 3, 2, 2), {"fix_gamma": False, "use_global_stats": True}),
]:
    function = functools.partial(batch_norm, **options)
    add(f"BatchNorm {data} {options}", function, data, (3,), (3,))
    add(f"BatchNorm in prediction {data} {options}", function, data, (3,), (3,), training=False)


def instance_norm(F, x, gamma, beta):
    centred = x - x.mean(axis=(2, 3), keepdims=True)
    z = centred / ((centred**2).mean(axis=(2, 3), keepdims=True) + 1e-3).sqrt()
    return z * gamma.reshape(-1, 1, 1) + beta.reshape(-1, 1, 1)


add(
    "InstanceNorm",
    lambda F, *inputs: F.InstanceNorm(*inputs),
    *[(2, 3, 2, 2), (3,), (3,)],
    reference=instance_norm,
    types=("float32",),
)
