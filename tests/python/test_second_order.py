"""Each second-order rule, against differences of MXNet's own first gradient."""

import contextlib
import functools

import mxnet as mx
import numpy as np
import pytest

import checks
import modes
from second_order_cases import CASES


class Block(mx.gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, *inputs):
        return self.function(F, *inputs)


@functools.cache
def weights(shape, seed):
    """Fixed numbers with a zero among them, on which many of MXNet's own rules give NaN."""
    values = np.random.default_rng(seed).integers(1, 9, shape) * np.float64(0.25)
    return np.where(np.arange(values.size).reshape(shape) == 1, 0, values)


def weighted_sum(arrays, seed):
    total = 0
    for offset, array in enumerate(arrays):
        make = mx.np.array if isinstance(array, mx.np.ndarray) else mx.nd.array
        total = total + (array * make(weights(array.shape, seed + offset), dtype=array.dtype)).sum()
    return total


def assert_near(got, expected, dtype, note):
    # float32 rounds by 6e-8 in each of some dozens of operations.
    tolerance = (1e-6 if dtype == "float64" else 2e-5) * max(1, np.abs(expected).max())
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, err_msg=note)


class Problem:
    """The gradients of a weighted sum of y + y^2, so that dy depends on the inputs too."""

    def __init__(self, case):
        self.case = case
        rng = np.random.default_rng(0)
        draws = (rng.uniform(case.low, case.high, shape) for shape in case.shapes)
        self.values = [np.array(draw, "float32").astype("float64") for draw in draws]
        self.indices = range(len(self.values))

    def arrays(self, values, dtype, leaves, request="write"):
        make = mx.np.array if self.case.numpy else mx.nd.array
        arrays = [make(value, dtype=dtype) for value in values]
        for i in leaves:
            arrays[i].attach_grad(request)
            arrays[i].grad[()] = 3
        return arrays

    @staticmethod
    def total(function, arrays):
        return weighted_sum([y + y * y for y in modes.as_list(function(*arrays))], 100)

    def differences(self):
        """Item [j][i] is the derivative of the weighted sum of gradient i by input j.

        The first gradients are checked on the way, since some of MXNet's are wrong.
        """
        function = functools.partial(self.case.reference or self.case.function, mx.nd)
        dtype, step = ("float32", 1) if self.case.is_polynomial else ("float64", 1e-6)

        def evaluate(values):
            arrays = self.arrays(values, dtype, self.indices)
            with mx.autograd.record(self.case.training):
                total = self.total(function, arrays)
            gradients = mx.autograd.grad(total, arrays, train_mode=self.case.training)
            return total.asnumpy().item(), [g.asnumpy() for g in gradients]

        def sums(values):
            total, gradients = evaluate(values)
            return [*(np.sum(g * weights(g.shape, i)) for i, g in enumerate(gradients)), total]

        result = [checks.central_differences(sums, self.values, j, step) for j in self.indices]
        for gradient, differences in zip(evaluate(self.values)[1], result):
            assert_near(gradient, differences[-1], dtype, "the first gradient")
        return result

    def second_order(self, function, dtype, wanted, leaves, request):
        arrays = self.arrays(self.values, dtype, leaves, request)
        with mx.autograd.record(self.case.training):
            gradients = mx.autograd.grad(
                self.total(function, arrays),
                [arrays[i] for i in wanted],
                create_graph=True,
                train_mode=self.case.training,
            )
            total = sum(weighted_sum([g], i) for i, g in zip(wanted, gradients))
        total.backward(train_mode=self.case.training)
        return [arrays[j].grad.asnumpy() - 3 * (request == "add") for j in leaves]


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_differences_of_the_first_gradient(name):
    case = CASES[name]
    problem = Problem(case)
    everything = list(problem.indices)
    # Which first gradients are taken, and which inputs want a gradient at all.
    choices = [(everything, everything)]
    if len(everything) > 1:
        choices += [([i], leaves) for i in everything for leaves in (everything, [i])]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mx.util.np_shape(case.numpy))
        stack.enter_context(mx.util.np_array(case.numpy))
        differences = problem.differences()
        imperative, block = functools.partial(case.function, mx.nd), Block(case.function)
        block.hybridize("BatchNorm" not in name, inline_limit=10**6)
        for dtype in case.types:
            for function, request in [(imperative, "write"), (imperative, "add"), (block, "write")]:
                for wanted, leaves in choices:
                    results = problem.second_order(function, dtype, wanted, leaves, request)
                    for j, result in zip(leaves, results):
                        expected = differences[j][wanted].sum(axis=0)
                        note = f"{dtype}, {request}, {function}, {wanted}, input {j}"
                        assert_near(result, expected, dtype, note)
