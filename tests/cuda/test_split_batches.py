"""A batch that needs too much scratch memory goes in parts."""

import controls
import mxnet as mx
import numpy as np
import pytest

import checks
import modes
import mxop_ext
from records import inv, matmul, qr, solve

pytestmark = pytest.mark.parametrize("gpu", controls.GPUS[:1], indirect=True, ids=["gpu0"])
LIMIT = "MXOP_EMULATOR_SCRATCH_BYTES"


def test_the_limit_is_2_gib(gpu):
    """Each of these takes 3.2 MiB of scratch memory, so 640 fit."""

    def products(batch):
        with controls.only_counting() as counts:
            mxop_ext.qr(mx.nd.empty((batch, 512, 512)), mode="r")
        return counts["products"]

    assert 2 * products(600) == products(700)


# Each limit in KiB holds two of the three items, so that a shorter part follows a full one.
@pytest.mark.parametrize(
    ("record", "case", "limit"),
    [
        (qr.RECORD, qr.example(3, 40, 240), 250),
        (inv.RECORD, inv.example(3, n=97), 150),
        (inv.RECORD, inv.example(3, n=20), 4),  # Only the gradient has parts.
        (solve.SOLVE, solve.example((3, 97, 97), (3, 97, 2)), 150),
        (solve.SOLVE, solve.example((12, 12), (3, 12, 800)), 250),
        (solve.LSTSQ, solve.example((3, 13, 12), (3, 13, 800)), 250),
        (matmul.RECORD, matmul.example((48, 48), (3, 48, 48)), 40),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_values_and_gradients_across_the_parts(record, case, limit, gpu, monkeypatch):
    inputs = record.inputs(case, "float32")
    with controls.only_counting() as whole:
        modes.imperative(
            record.function,
            inputs,
            ["add"] * len(inputs),
            checks.random_output_grads(record.reference(*checks.widen(inputs)), "float32"),
        )
    monkeypatch.setenv(LIMIT, str(limit << 10))
    with controls.counting() as parts:
        checks.check(record, inputs, {}, requests=["add"] * len(inputs))
    before, after = (counts["launches"] + counts["products"] for counts in (whole, parts))
    assert before < after <= 2 * before


@pytest.mark.parametrize("singular", [1, 2])
def test_a_singular_matrix_in_any_part_is_named_or_nan_alone(singular, gpu, monkeypatch):
    monkeypatch.setenv(LIMIT, str(150 << 10))
    a = np.tile(2 * np.eye(97, dtype="float32"), (3, 1, 1))
    expected = a / 4
    a[singular, 50], expected[singular] = 0, np.nan
    with pytest.raises(mx.MXNetError, match=f"the matrix at index {singular} is singular"):
        checks.evaluate(mxop_ext.inv, [a])
    np.testing.assert_array_equal(checks.evaluate(mxop_ext.inv, [a], check=False)[0], expected)
