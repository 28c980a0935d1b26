"""Random uses of each operator and layer that can be exported, and how to run one both ways."""

import random

import mxnet as mx
import numpy as np
import onnxruntime
from mxnet.gluon import nn, rnn

LEFT_OUT = object()
CASES = {}


class Draw:
    """The choices of one case. Another `variant` changes only the values and the free sizes."""

    def __init__(self, name, seed, variant):
        self._choices, self._variant = random.Random(f"{name} {seed}"), variant
        self.values = np.random.default_rng([seed, variant])
        self.dtype = self.pick(*["float32"] * 4, "float64", "float16")
        self.inputs, self.params = {}, {}
        self.may_be_refused = False

    def pick(self, *choices):
        return self._choices.choice(choices)

    def maybe(self, *choices):
        return self.pick(LEFT_OUT, *choices)

    def flag(self):
        return self.maybe(True, False, 1, 0, "true", "false")

    def size(self, least=1):
        """A size that a model with dynamic shapes must not rely on."""
        return least + (self._choices.randrange(4) + self._variant) % 4

    def shape(self, *ranks, least=1):
        return [self.size(least) for _ in range(self.pick(*ranks or (1, 2, 3, 4)))]

    def axis(self, rank):
        return self._choices.randrange(-rank, rank)

    def axes(self, rank, count=None):
        chosen = self._choices.sample(range(rank), count or self._choices.randint(1, rank))
        return tuple(axis - self.pick(0, rank) for axis in chosen)

    def each(self, count, *choices):
        return tuple(self.pick(*choices) for _ in range(count))

    def refusable(self, condition):
        self.may_be_refused |= bool(condition)

    def given(self, array, dtype=None):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = np.array(array).astype(dtype or self.dtype)
        return mx.sym.var(name)

    def input(self, *shape, low=-2, high=2):
        return self.given(self.values.uniform(low, high, shape))

    def distinct(self, *shape):
        return self.given(self.values.permutation(np.prod(shape)).reshape(shape) - 3)

    def whole(self, *shape, low=-2, high=2, dtype=None):
        return self.given(self.values.integers(low, high + 1, shape), dtype)


def case(*names):
    def register(function):
        CASES.update(dict.fromkeys(names, function))
        return function

    return register


def is_on(flag):
    return flag in (True, "true")


def operator(name):
    """The symbol function, which here takes LEFT_OUT for an option."""
    spaces = [mx.sym, mx.sym.contrib, mx.sym._internal]
    function = next(getattr(space, name) for space in spaces if hasattr(space, name))
    return lambda *inputs, **options: function(
        *inputs, **{key: value for key, value in options.items() if value is not LEFT_OUT}
    )


@case("tanh", "cos", "sin", "tan", "arccos", "arcsin", "arctan", "sigmoid", "relu", "exp")
@case("negative", "abs", "ceil", "floor", "square", "identity", "BlockGrad", "MakeLoss", "Flatten")
@case("zeros_like", "ones_like", "shape_array", "size_array", "div_sqrt_dim")
def unary(d, f):
    return f(d.input(*d.shape(), low=-1, high=1))


@case("log", "log2", "sqrt", "reciprocal")
def positive(d, f):
    return f(d.input(*d.shape(), low=0.1))


@case("logical_not")
def logical_not(d, f):
    return f(d.whole(*d.shape()))


@case("elemwise_add", "elemwise_sub", "elemwise_mul", "elemwise_div", "_maximum", "_minimum")
@case("_power", "add_n")
def elementwise(d, f):
    shape = d.shape()
    return f(d.input(*shape, low=0.1), d.input(*shape, low=0.1))


@case(*(f"broadcast_{name}" for name in ("add", "sub", "mul", "minimum", "mod", "equal")))
@case(*(f"broadcast_{name}" for name in ("not_equal", "lesser", "lesser_equal", "greater")))
@case("broadcast_greater_equal", *(f"broadcast_logical_{name}" for name in ("and", "or", "xor")))
def broadcast(d, f):
    shape, d.dtype = d.shape(), d.pick(d.dtype, d.dtype, "int32", "int64")
    other = [d.pick(1, size) for size in shape][d.pick(0, -1) :]
    return f(d.whole(*shape), d.whole(*other, low=1) if "int" in d.dtype else d.whole(*other))


@case("broadcast_div", "broadcast_power")
def broadcast_positive(d, f):
    shape = d.shape()
    return f(d.input(*shape, low=0.1), d.input(*[d.pick(1, size) for size in shape], low=0.1))


@case(*(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div", "rdiv", "power")))
@case(*(f"_{name}_scalar" for name in ("rpower", "maximum", "minimum", "equal", "greater")))
@case(*(f"_{name}_scalar" for name in ("greater_equal", "lesser", "lesser_equal")))
def with_number(d, f):
    d.dtype = d.pick(d.dtype, d.dtype, "int32", "int64")
    scalar, is_int = d.pick((2, True), (2.0, False), (1.5, False), (1.5, LEFT_OUT))
    return f(d.whole(*d.shape(), low=1, high=3), scalar=scalar, is_int=is_int)


@case("clip")
def clip(d, f):
    return f(d.input(*d.shape()), a_min=d.pick(-1, 0.25, -np.inf), a_max=d.pick(0.5, 6, np.inf))


@case("hard_sigmoid")
def hard_sigmoid(d, f):
    return f(d.input(*d.shape()), alpha=d.maybe(1), beta=d.maybe(0.1))


@case("Cast")
def cast(d, f):
    return f(d.input(*d.shape(), low=0), dtype=d.pick("int32", "uint8", "float16", "float64")) + 1


@case("sum", "mean", "prod", "max", "min")
def reduction(d, f):
    rank = len(shape := d.shape())
    axis = d.maybe(None, (), d.axis(rank), d.axes(rank), list(d.axes(rank)), d.axes(rank, rank))
    x = d.input(*shape, low=0.9, high=1.1)
    return f(x, axis=axis, keepdims=d.flag(), exclude=d.flag())


@case("norm")
def norm(d, f):
    rank = len(shape := d.shape())
    axis = d.maybe(None, d.axis(rank), d.axes(rank))
    return f(d.input(*shape), ord=d.maybe(1, 2), axis=axis, keepdims=d.flag())


@case("argmax", "argmin")
def argmax(d, f):
    shape = d.shape()
    return f(d.whole(*shape), axis=d.maybe(*[d.axis(len(shape))] * 3), keepdims=d.flag())


@case("topk")
def topk(d, f):
    shape, wanted = d.shape(least=2), d.maybe("value", "indices", "both", "mask")
    d.refusable(wanted == "mask")
    options = {"axis": d.maybe(None, d.axis(len(shape))), "k": d.maybe(0, 1, 2), "ret_typ": wanted}
    return f(d.distinct(*shape), is_ascend=d.flag(), dtype=d.maybe("int32", "int64"), **options)


@case("argsort")
def argsort(d, f):
    d.dtype = d.pick("float32", "float64")
    axis = d.maybe(None, d.axis(len(shape := d.shape())))
    return f(d.distinct(*shape), axis=axis, is_ascend=d.flag(), dtype=d.maybe("int32", "int64"))


@case("Activation")
def activation(d, f):
    kind = d.pick("relu", "sigmoid", "softrelu", "softsign", "tanh")
    return f(d.input(*d.shape()), act_type=kind)


@case("LeakyReLU")
def leaky_relu(d, f):
    kind = d.maybe("elu", "gelu", "leaky", "prelu", "selu", "rrelu")
    d.refusable(kind == "rrelu")
    shape = d.pick([3], [d.size(), 3], [d.size(), 3, 3], [d.size(), 3, d.size(), 3])
    slopes = [d.input(d.pick(1, 3))] if kind == "prelu" else []
    return f(d.input(*shape), *slopes, act_type=kind, slope=d.maybe(0.1, 2))


@case("Dropout")
def dropout(d, f):
    return f(d.input(*d.shape()), p=d.maybe(0.3), axes=d.maybe((0,)), mode=d.maybe("training"))


@case("softmax", "log_softmax")
def softmax(d, f):
    axis = d.axis(len(shape := d.shape()))
    options = {"temperature": d.maybe(None, 1, 0.5), "dtype": d.maybe(None, "float64")}
    return f(d.input(*shape), axis=d.maybe(axis), **options)


@case("softmax with lengths")
def softmax_with_lengths(d, _):
    axis = d.pick(-1, *range(len(shape := d.shape(2, 3, 4))))
    x = d.input(*shape)
    lengths = d.whole(*np.delete(shape, axis), low=0, high=shape[axis], dtype="int32")
    options = {"use_length": d.pick(True, 1), "temperature": d.pick(None, 2)}
    return mx.sym.softmax(x, lengths, axis=axis, **options)


@case("SoftmaxOutput")
def softmax_output(d, f):
    shape, flags = d.shape(2, 3, 4), {"multi_output": d.flag(), "preserve_shape": d.flag()}
    if len(shape) > 2 and not any(map(is_on, flags.values())):
        d.dtype = "float64"  # In float32 MXNet's CPU takes the last axis, against its own manual.
    return f(d.input(*shape), **flags)


@case("LogisticRegressionOutput")
def logistic_output(d, f):
    return f(d.input(*d.shape(1, 2, 3)))


@case("SoftmaxActivation")
def softmax_activation(d, f):
    d.dtype, mode = "float32", d.maybe("instance", "channel")
    return f(d.input(*d.shape(3, 4) if mode == "channel" else d.shape(2, 3, 4)), mode=mode)


@case("FullyConnected")
def dense(d, f):
    d.dtype = d.pick("float32", "float64")
    x = d.input(d.size(), *d.each(d.pick(1, 2, 3), 1, 2, 3))
    return f(x, num_hidden=3, no_bias=d.flag(), flatten=d.flag())


def convolution_options(d, rank):
    d.dtype = "float32"  # onnxruntime has no float64 for these, and MXNet's CPU no float16.
    return {
        "kernel": d.each(rank, 1, 2, 3),
        "stride": d.maybe(d.each(rank, 1, 2, 3)),
        "dilate": d.maybe(d.each(rank, 1, 2)),
        "pad": d.maybe(d.each(rank, 0, 1)),
        "num_filter": 4,
        "num_group": d.maybe(2),
        "no_bias": d.flag(),
        "layout": d.maybe(None, ["NCW", "NCHW", "NCDHW"][rank - 1]),
    }


@case("Convolution")
def convolution(d, f):
    options = convolution_options(d, rank := d.pick(1, 2, 2, 3))
    return f(d.input(d.size(), 2, *d.shape(rank, least=5)), **options)


@case("Deconvolution")
def deconvolution(d, f):
    options = convolution_options(d, rank := d.pick(1, 2, 2))
    if options["stride"] is not LEFT_OUT:
        options["adj"] = d.maybe(tuple(d.pick(0, stride - 1) for stride in options["stride"]))
    return f(d.input(d.size(), 2, *d.shape(rank, least=3)), **options)


@case(*(f"Pooling {part}" for part in range(4)))  # It has the most options.
def pooling(d, _):
    rank, last = d.pick(1, 2, 2, 3), d.pick(False, False, True)
    kind = d.maybe("max", "avg", "avg", "avg", "sum", "lp")
    kernel, axes = d.each(rank, 1, 2, 3), "DHW"[-rank:]
    stride, pad = d.each(rank, 1, 2, 3), tuple(d.pick(0, size // 2) for size in kernel)
    convention = d.maybe("valid", "full", "full", "same" if (rank, kind) == (1, "max") else "full")
    if convention == "same":
        last, pad = False, LEFT_OUT
    if (rank, kind) == (3, "avg"):  # For a window that lies outside, MXNet would divide by zero.
        stride = tuple(min(s, k - p) for s, k, p in zip(stride, kernel, pad))
    return operator("Pooling")(
        d.input(*d.shape(rank + 2, least=3)),
        kernel=kernel,
        stride=d.maybe(stride, stride),
        pad=d.maybe(pad),
        pool_type=kind,
        p_value=d.pick(1, 2, 3) if kind == "lp" else d.maybe(None),
        pooling_convention=convention,
        global_pool=d.pick(d.flag(), LEFT_OUT),
        count_include_pad=d.pick(d.flag(), d.flag(), None),
        layout=f"N{axes}C" if last else d.maybe(f"NC{axes}"),
    )


@case("AdaptiveAvgPooling2D")
def adaptive_pooling(d, f):
    d.refusable((size := d.maybe(1, (1, 1), 2)) == 2)
    return f(d.input(*d.shape(4)), output_size=size)


@case("BilinearResize2D")
def bilinear(d, f):
    x = d.input(*d.shape(4, least=2))
    how = d.pick(
        {"height": d.pick(1, 3, 8), "width": d.maybe(2, 7)},
        {"scale_height": d.pick(0.5, 1.7, 2), "scale_width": d.pick(0.6, 3)},
        {"mode": "odd_scale", "scale_height": 2, "scale_width": 3},
        {"mode": d.pick("like", "like", "to_even_up", "to_odd_down")},
    )
    d.refusable(how.get("mode", "like") != "like")
    like = [d.input(*d.shape(4))] if how.get("mode") == "like" else []
    return f(x, *like, align_corners=d.flag(), **how)


@case("UpSampling")
def upsampling(d, f):
    return f(d.input(*d.shape(4)), scale=d.pick(1, 2, 3, 4), sample_type="nearest")


@case("Crop")
def crop(d, f):
    d.dtype = "float32"
    d.refusable(is_on(centre := d.flag()))
    x, options = d.input(2, 2, *d.shape(2, least=6)), {"offset": d.maybe((1, 2))}
    if d.pick(True, False):
        return f(x, h_w=(3, 2), center_crop=centre, **options)
    return f(x, d.input(2, 2, *d.shape(2)), center_crop=centre, **options)


@case("Pad")
def pad(d, f):
    widths = (0, 0, 0, 0, *d.each(2 * (rank := d.pick(2, 3)), 0, 1, 2))
    options = {"mode": d.pick("constant", "edge", "reflect"), "constant_value": d.maybe(1.5)}
    return f(d.input(*d.shape(rank + 2, least=3)), pad_width=widths, **options)


def with_channels(d, *ranks):
    axis = d.axis(len(shape := d.shape(*ranks)))
    shape[axis] = 3
    return d.input(*shape), axis


@case("BatchNorm")
def batch_norm(d, f):
    x, axis = with_channels(d, 2, 3, 4)
    return f(x, axis=axis, eps=d.maybe(0.1), fix_gamma=d.flag(), use_global_stats=d.flag())


@case("LayerNorm")
def layer_norm(d, f):
    x, axis = with_channels(d)
    return f(x, axis=axis, eps=d.pick(0.01, 0.1))


@case("InstanceNorm")
def instance_norm(d, f):
    d.dtype = "float32"
    return f(d.input(d.size(), 3, *d.shape(1, 2, 3, least=3)), eps=d.maybe(0.1))


@case("L2Normalization")
def l2_normalization(d, f):
    mode = d.maybe("instance", "channel", "spatial")
    return f(d.input(*d.shape(3, 4)), mode=mode, eps=d.maybe(0.5))


@case("LRN")
def lrn(d, f):
    d.dtype, options = "float32", {"alpha": d.maybe(0.5), "beta": d.maybe(1), "knorm": d.maybe(3)}
    return f(d.input(*d.shape(4)), nsize=d.pick(1, 3, 5), **options)


@case("dot")
def dot(d, f):
    d.dtype, inner, flags = d.pick("float32", "float64"), d.size(), (d.flag(), d.flag())
    left, right = [*d.shape(0, 1, 1, 2), inner], [inner, *d.shape(0, 1, 1, 2)]
    flags = flags if len(left + right) > 2 else (False, False)
    left, right = np.roll(left, is_on(flags[0])), np.roll(right, -is_on(flags[1]))
    return f(d.input(*left), d.input(*right), transpose_a=flags[0], transpose_b=flags[1])


def matrices(d, batch):
    d.dtype, (m, n, k), flags = d.pick("float32", "float64"), d.shape(3), (d.flag(), d.flag())
    shapes = [[*batch, *s[:: -1 if is_on(on) else 1]] for s, on in zip([(m, k), (k, n)], flags)]
    return shapes, {"transpose_a": flags[0], "transpose_b": flags[1]}


@case("batch_dot")
def batch_dot(d, f):
    shapes, flags = matrices(d, d.shape(1, 2))
    return f(*(d.input(*shape) for shape in shapes), **flags)


@case("linalg_gemm2")
def gemm2(d, f):
    shapes, flags = matrices(d, batch := d.shape(0, 1, 2))
    if (axis := d.maybe(-2, 0)) == 0:
        shapes = [[shape[-2], *batch, shape[-1]] for shape in shapes]
    return f(*(d.input(*shape) for shape in shapes), alpha=d.maybe(0.5), axis=axis, **flags)


@case("self attention")
def attention(d, _):
    d.dtype, heads = "float32", d.pick(1, 2)
    x = d.input(d.size(), d.size(), 12)
    scores = mx.sym.contrib.interleaved_matmul_selfatt_qk(x, heads=heads)
    return mx.sym.contrib.interleaved_matmul_selfatt_valatt(x, scores, heads=heads)


@case("Reshape")
def reshape(d, f):
    codes = d.pick(
        *[(-1,), (0, -1), (0, 0, -1), (-1, 0), (-1, 2), (0, 2, -1, 0), (-2,), (-2, 1), (0, -2)],
        *[(-3, -2), (-3, -1), (0, -3, 0), (-3, -3), (-3, 0, -1), (0, -4, 2, -1, -2)],
        *[(0, -4, -1, 4, 0, 0), (-4, 1, -1, -2), (-1, -3)],
    )
    shape = [d.size(), 4, d.size(), d.size()]
    if is_on(reverse := d.flag()):
        shape, codes = shape[::-1], codes[::-1]
    return f(d.input(*shape), shape=codes, reverse=reverse)


@case("reshape_like")
def reshape_like(d, f):
    a, b, c = d.shape(3)
    ends = {"lhs_end": d.pick(1, -1), "rhs_end": d.pick(2, -1), "lhs_begin": d.maybe(0, None, -2)}
    if d.pick(True, False):
        return f(d.input(a * b, c), d.input(a, b, 5), rhs_begin=d.maybe(0, None, -3), **ends)
    return f(d.input(a * b, c), d.input(a, b, c))


@case("transpose")
def transpose(d, f):
    rank = len(shape := d.shape())
    return f(d.input(*shape), axes=d.maybe((), tuple(a % rank for a in d.axes(rank, rank))))


@case("SwapAxis")
def swap_axes(d, f):
    rank = len(shape := d.shape())
    return f(d.input(*shape), dim1=d.maybe(d.axis(rank)), dim2=d.axis(rank))


@case("expand_dims")
def expand_dims(d, f):
    return f(d.input(*(shape := d.shape())), axis=d.axis(len(shape) + 1))


@case("squeeze")
def squeeze(d, f):
    shape = d.pick([1], [1, 1], [1, d.size(2), 1])
    return f(d.input(*shape), axis=d.maybe(0, -1, None, (0, -1)[: len(shape)]))


@case("Concat")
def concat(d, f):
    shape = d.shape(2, 3)
    return f(d.input(*shape), d.input(*shape), dim=d.maybe(d.axis(len(shape))))


@case("stack")
def stack(d, f):
    shape = d.shape()
    return f(d.input(*shape), d.input(*shape), axis=d.maybe(d.axis(len(shape) + 1)))


@case("reverse")
def reverse(d, f):
    rank = len(shape := d.shape())
    return f(d.input(*shape), axis=d.pick(d.axis(rank) % rank, [a % rank for a in d.axes(rank)]))


@case("slice")
def slice_(d, f):
    forward = [(None, None, None), (1, None, 1), (0, -1, 2), (None, 2, 3)]
    backward = [(None, None, -1), (2, 0, -1), (-1, None, -2), (None, 0, -2)]
    begin, end, step = zip(*d.each(d.pick(1, 2), *forward, *backward))
    step = step if any(step) else d.maybe(step)
    return f(d.input(*d.shape(2, 3, least=3)), begin=begin, end=end, step=step)


@case("slice_axis")
def slice_axis(d, f):
    axis = d.axis(len(shape := d.shape(least=3)))
    begin, end = d.pick((0, None), (1, 3), (-2, None), (0, -1))
    return f(d.input(*shape), axis=axis, begin=begin, end=end)


@case("slice_like")
def slice_like(d, f):
    rank = len(shape := d.shape(least=4))
    return f(d.input(*shape), d.input(*d.shape(rank)), axes=d.maybe((), d.axes(rank)))


@case("SliceChannel")
def split(d, f):
    axis, count, squeezed = d.axis(len(shape := d.shape(1, 2, 3))), d.pick(1, 2, 12), d.flag()
    shape[axis] = count if is_on(squeezed) else count * shape[axis]
    return f(d.input(*shape), num_outputs=count, axis=axis, squeeze_axis=squeezed)


@case("split_v2")
def split_v2(d, f):
    axis, squeezed = d.axis(len(shape := d.shape(2, 3))), d.pick(True, False, 0)
    shape[axis] = 3 if squeezed else 3 * shape[axis]
    return f(d.input(*shape), d.pick(3, (1, 2)), axis=axis, squeeze_axis=squeezed)


@case("tile")
def tile(d, f):
    return f(d.input(*d.shape(1, 2)), reps=d.pick(2, d.each(d.pick(1, 2, 3), 1, 2)))


@case("repeat")
def repeat(d, f):
    axis = d.axis(len(shape := d.shape()))
    return f(d.input(*shape), repeats=d.pick(1, 2, 3), axis=d.maybe(None, axis, axis))


@case("broadcast_to")
def broadcast_to(d, f):
    return f(d.input(1, d.size(), 2), shape=(d.pick(0, 1, 3), 0, d.pick(0, 2)))


@case("broadcast_axis")
def broadcast_axis(d, f):
    axis, size = d.pick((0, 3), (2, 2), ((0, 2), (2, 3)), ((2, 0), (1, 4)))
    return f(d.input(1, d.size(), 1), axis=axis, size=size)


@case("broadcast_like")
def broadcast_like(d, f):
    left, right = d.pick((LEFT_OUT, LEFT_OUT), ((0,), (2,)), ((-1, 0), (0, -2)))
    shape = d.shape(3)
    return f(d.input(1, shape[1], 1), d.input(*shape), lhs_axes=left, rhs_axes=right)


@case("depth_to_space", "space_to_depth")
def blocks(d, f):
    return f(d.input(d.size(), 8, 2 * d.size(), 2 * d.size()), block_size=d.pick(1, 2))


@case("where")
def where(d, f):
    shape = d.shape()
    mask = d.whole(*d.pick(shape, shape[:1]), dtype=d.pick(None, "int32"))
    return f(mask, d.input(*shape), d.input(*shape)) * 0.5


@case("take")
def take(d, f):
    axis, mode = d.axis(len(shape := d.shape(1, 2, 3))), d.maybe("clip", "wrap", "raise")
    bounds = {"low": 0, "high": 0} if mode == "raise" else {"low": -5, "high": 5}
    return f(d.input(*shape), d.whole(*d.shape(1, 2), **bounds), axis=d.maybe(axis), mode=mode)


@case("gather_nd")
def gather_nd(d, f):
    x = d.input(*d.shape(2, 3, least=2))
    return f(x, d.whole(d.pick(1, 2), *d.shape(1, 2), low=0, high=1))


@case("Embedding")
def embedding(d, f):
    rows = d.whole(*d.shape(1, 2), low=-1, high=5, dtype=d.pick("float32", "int32"))
    return f(rows, input_dim=5, output_dim=3, dtype=d.dtype)


@case("one_hot")
def one_hot(d, f):
    options = {"on_value": d.maybe(3), "off_value": d.maybe(-1), "dtype": d.maybe("int32")}
    return f(d.whole(*d.shape(1, 2), low=-1, high=4), depth=4, **options) * 2


@case("SequenceMask")
def sequence_mask(d, f):
    shape, axis, on = d.shape(2, 3, 4), d.pick(0, 1), d.flag()
    x, lengths = d.input(*shape), is_on(on) and [d.whole(shape[1 - axis], low=1, high=shape[axis])]
    return f(x, *lengths or [], use_sequence_length=on, axis=axis, value=d.maybe(-3))


@case("SequenceReverse")
def sequence_reverse(d, f):
    shape, on = d.shape(2, 3, 4), d.flag()
    x, lengths = d.input(*shape), is_on(on) and [d.whole(shape[1], low=1, high=shape[0])]
    return f(x, *lengths or [], use_sequence_length=on)


@case("zeros", "ones")
def filled(d, f):
    x = d.input(d.size(), 3)
    return x + f(shape=(0, 3), dtype=d.dtype)


@case("arange")
def arange(d, f):
    d.dtype = d.pick("float32", "float64")  # In float16 MXNet cuts the step to a whole number.
    start, stop = d.pick((4, None), (1, 5), (0.5, 4))
    steps = f(start, stop, step=d.maybe(2, 0.5), repeat=d.maybe(2), dtype=d.dtype)
    return mx.sym.broadcast_add(d.input(d.size(), 1), steps)


@case("arange_like")
def arange_like(d, f):
    d.dtype = d.pick("float32", "float64")
    axis = d.maybe(None, d.axis(len(shape := d.shape())))
    return f(d.input(*shape), start=d.maybe(2), step=d.maybe(0.5, -1), axis=axis)


@case("RNN")
def fused_rnn(d, f):
    d.dtype, mode, layers = (
        "float32",
        d.pick("lstm", "gru", "rnn_tanh", "rnn_relu"),
        d.pick(1, 2, 3),
    )
    steps, batch, both = d.size(), d.size(), d.flag()
    x, weights = d.input(steps, batch, d.pick(2, 3)), mx.sym.var("weights")
    states = [d.input(layers * (1 + is_on(both)), batch, 3) for _ in range(1 + (mode == "lstm"))]
    options = {"num_layers": layers, "bidirectional": both, "state_outputs": d.flag()}
    return f(x, weights, *states, mode=mode, state_size=3, p=d.maybe(0.5), **options)


def regions(d):
    corners = np.sort(d.values.uniform(0, 7, (count := d.size(), 2, 2)), axis=1).reshape(-1, 4)
    return d.given(np.c_[d.values.integers(0, 2, count), corners])


@case("ROIPooling")
def roi_pooling(d, f):
    d.dtype = "float32"
    return f(d.input(2, 3, 8, 8), regions(d), pooled_size=(2, 3), spatial_scale=d.pick(1, 0.5))


@case("ROIAlign")
def roi_align(d, f):
    d.dtype, aligned = "float32", d.flag()
    d.refusable(is_on(aligned))
    options = {"spatial_scale": d.pick(1, 0.5), "sample_ratio": d.maybe(-1, 2), "aligned": aligned}
    return f(d.input(2, 3, 8, 8), regions(d), pooled_size=(2, 3), **options)


@case("box_decode")
def box_decode(d, f):
    d.dtype, count = "float32", d.size()
    options = {"std0": d.maybe(0.1), "std3": d.maybe(0.2), "clip": d.maybe(0.5)}
    x, anchors = d.input(d.size(), count, 4), d.input(1, count, 4)
    return f(x, anchors, format=d.maybe("center", "corner"), **options)


@case("box_nms")
def box_nms(d, f):
    d.dtype, shape = d.pick("float32", "float64"), [*d.shape(0, 1, 2), d.size(8)]
    ids, scores = d.values.integers(-1, 3, (*shape, 1)), d.values.integers(-1, 9, (*shape, 1)) / 8
    boxes = d.values.uniform(0, 0.6, (*shape, 4)) + np.array([0, 0, 0.45, 0.45])
    form = d.maybe("corner", "center")
    return f(
        d.given(np.concatenate([ids, scores, boxes], axis=-1)),
        overlap_thresh=d.maybe(0.2),
        valid_thresh=d.maybe(0.25, -1, 2),
        topk=d.maybe(0, 3, 100),
        id_index=d.maybe(0, 0),
        background_id=d.maybe(0),
        force_suppress=d.flag(),
        in_format=form,
        out_format=form,
    )


@case("Gluon layers")
def gluon_layers(d, _):
    d.dtype, on = "float32", lambda: d.pick(True, False)
    window = {"pool_size": d.pick(2, 3), "padding": d.pick(0, 1), "ceil_mode": on()}
    first, second = (
        d.pick(
            lambda: nn.Conv2D(4, 3, padding=1, use_bias=on(), activation=d.pick(None, "relu")),
            lambda: nn.Conv2DTranspose(4, 3, strides=2, output_padding=d.pick(0, 1)),
            lambda: nn.BatchNorm(scale=on(), center=on(), axis=d.pick(1, -3)),
            lambda: nn.InstanceNorm(scale=on(), epsilon=0.1),
            lambda: nn.LayerNorm(axis=d.pick(1, -3), epsilon=0.1),
            lambda: nn.PReLU(in_channels=d.pick(1, 4)),
            lambda: nn.AvgPool2D(strides=1, count_include_pad=on(), **window),
            lambda: nn.AvgPool2D(strides=2, **window),
            lambda: nn.MaxPool2D(strides=1, **window),
            lambda: nn.ReflectionPad2D(1),
            lambda: mx.gluon.contrib.nn.PixelShuffle2D(1),
            *[nn.ELU, nn.SELU, nn.GELU, nn.Swish, lambda: nn.LeakyReLU(0.2)],
        )()
        for _ in range(2)
    )
    return second(first(d.input(d.size(), 4, d.size(7), d.size(7))))


@case("Gluon recurrent layers")
def gluon_recurrent(d, _):
    d.dtype, kind = "float32", d.pick(rnn.RNN, rnn.LSTM, rnn.GRU)
    options = {"layout": d.pick("TNC", "NTC"), "bidirectional": d.pick(True, False)}
    return kind(3, d.pick(1, 2), input_size=2, **options)(d.input(d.size(), d.size(), 2))


class Use:
    """One case: its symbol, inputs and parameters."""

    def __init__(self, name, seed, variant=0):
        d = Draw(name, seed, variant)
        with mx.name.NameManager():
            self.symbol = CASES[name](d, None if " " in name else operator(name))
        self.may_be_refused = d.may_be_refused
        names = self.symbol.list_inputs()
        self.inputs = {name: d.inputs[name] for name in names if name in d.inputs}
        shapes, _, more_shapes = self.symbol.infer_shape(
            **{n: a.shape for n, a in d.inputs.items()}
        )
        types, _, more_types = self.symbol.infer_type(**{n: a.dtype for n, a in d.inputs.items()})
        names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        self.arrays = {}
        for name, shape, dtype in zip(names, shapes + more_shapes, types + more_types):
            values = np.random.default_rng([seed, *name.encode()])  # The same in each variant.
            random_values = values.uniform(0.1 if name.endswith("_var") else -1, 1, shape)
            self.arrays[name] = mx.nd.array(d.inputs.get(name, random_values), mx.cpu(), dtype)
        self.params = {
            name: array
            for name, array in self.arrays.items()
            if name not in self.inputs and not name.endswith("_label")
        }

    def in_mxnet(self):
        outputs = mx.nd.CachedOp(self.symbol)(*map(self.arrays.get, self.symbol.list_inputs()))
        return [
            output.asnumpy() for output in (outputs if isinstance(outputs, list) else [outputs])
        ]

    def export(self, path, **options):
        shapes, types = zip(*((array.shape, array.dtype) for array in self.inputs.values()))
        mx.onnx.export_model(self.symbol, self.params, shapes, list(types), path, **options)

    def assert_same_in(self, session):
        results, expected = session.run(None, self.inputs), self.in_mxnet()
        assert [(r.shape, r.dtype) for r in results] == [(e.shape, e.dtype) for e in expected]
        floats = [a.dtype for a in [*self.inputs.values(), *expected] if a.dtype.kind == "f"]
        # Most options are float32 in MXNet, whatever the arrays' type.
        epsilon = max(np.finfo(dtype).eps for dtype in [*floats, np.float32])
        bound = epsilon * (8 if np.float16 in floats else 64)
        for result, wanted in zip(results, expected):
            usual = np.abs(wanted[np.abs(wanted.astype(float)) < 6e4]).max(initial=1)
            np.testing.assert_allclose(result, wanted, rtol=bound, atol=bound * usual)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
