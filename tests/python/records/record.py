"""What the contract suite needs to know about an operator."""

import itertools
from dataclasses import dataclass, field
from typing import Callable, Optional

import numpy as np


@dataclass(frozen=True)
class Example:
    name: str
    make_inputs: Callable  # From a NumPy generator. Float inputs are float64.
    options: dict = field(default_factory=dict)
    large: bool = False  # Fills blocks and threads. Too large for a full Jacobian.
    epsilons: float = 0  # In place of the record's, where its rule gives another number.
    gradient_epsilons: float = 0  # In place of those, for the gradients.
    types: tuple = ()  # Of the first inputs, in place of the one that a test asks for.
    true_gradient: bool = True  # False if it is not meant to match finite differences.


@dataclass(frozen=True)
class BadCall:
    inputs: list
    options: dict
    message: str  # What follows the operator's name.


@dataclass(frozen=True)
class Record:
    operator: str  # As registered.
    function_name: str  # Empty for an internal operator.
    # Both in float64 and training mode. (*inputs, **options) -> outputs, and
    # (output_grads, *inputs, **options) -> gradients of the differentiable inputs.
    reference: Callable
    reference_gradients: Callable
    differentiable: int  # This many of the first inputs.
    # The error allowed, in epsilons of the type, relative to the largest expected element:
    # of an output, or of one row of a gradient.
    epsilons: float
    examples: list  # The first stands for the operator wherever one is enough.
    empty_examples: list
    bad_calls: list
    # Like reference_gradients, for the first input alone: terms of its gradient that can cancel
    # whatever the outputs' gradients are. A row's size is at least theirs.
    cancelling_terms: Optional[Callable] = None
    second_order: bool = False
    # Past a GPU grid's 65,535 blocks, or past one chunk of a kernel's workspace.
    huge_examples: list = field(default_factory=list)
    # In 16 bits, or rounded to them. They run with float32 only, and have no finite differences.
    narrow_examples: list = field(default_factory=list)
    types: str = "float32 or float64"  # As its errors list them.
    # Names the last differentiable inputs, if the function takes them as options. The operator
    # then has them last, and `flags` are its options that say so.
    array_options: tuple = ()
    flags: dict = field(default_factory=dict)
    input_slots: tuple = ()  # Their places among all of the operator's inputs, if there are gaps.
    constants: tuple = ()  # The places of differentiable inputs whose gradient is defined as zero.
    only_type: str = ""  # If the operator computes in a single one.
    sums_type: str = ""  # If its outputs have a single one.
    stacks_shards: bool = False  # Whether the first axis is not the batch.
    shows_nan: bool = True  # False if a NaN in the input may rightly go unseen.
    input_names: tuple = ()  # Those of an internal operator, in its own order.
    outputs: tuple = ()  # The places of the outputs that count, if not all do.
    variant: str = ""  # Tells it from another record of the operator.

    @property
    def name(self):
        return "-".join(filter(None, [self.operator, self.variant, *self.array_options]))

    @property
    def function(self):
        import mxop_ext  # Not above: tools/check_gpu.py reads the records without MXNet.

        def public(*inputs, **options):
            plain, arrays = self.split(inputs)
            function = getattr(mxop_ext, self.function_name)
            return function(*plain, **dict(zip(self.array_options, arrays)), **options)

        def internal(*inputs, name=None, **options):
            named = dict(zip(self.input_names, itertools.chain(*self.split(inputs))))
            results = mxop_ext._mxnet.operators.invoke(
                self.operator, named, name, **options, **self.flags
            )
            return [results[place] for place in self.outputs] if self.outputs else results

        return public if self.function_name else internal

    def output_type(self, dtype):
        return np.dtype(self.sums_type or self.only_type or np.promote_types(dtype, "float32"))

    def split(self, inputs):
        """The function's positional arguments, and those of array_options."""
        first, end = self.differentiable - len(self.array_options), self.differentiable
        return [*inputs[:first], *inputs[end:]], list(inputs[first:end])

    def inputs(self, example, dtype="float64", seed=0):
        arrays = example.make_inputs(np.random.default_rng(seed))
        types = [*example.types, *[self.only_type or dtype] * self.differentiable][
            : self.differentiable
        ]
        return [a.astype(t) for a, t in zip(arrays, types)] + arrays[self.differentiable :]


def normal(*shapes):
    """Makes inputs of these shapes."""
    return lambda rng: [rng.standard_normal(shape) for shape in shapes]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def label_of(*parts):
    """A test id from shapes and options."""
    words = ("x".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in parts)
    return "-".join(words)


def transposed(matrices):
    return np.swapaxes(matrices, -1, -2)


def with_singular_values(rng, batch, values):
    """Random square matrices. They need pivoting, and are as well conditioned as `values` say."""
    u, v = np.linalg.qr(rng.standard_normal((2, *batch, len(values), len(values))))[0]
    return u * values @ v
