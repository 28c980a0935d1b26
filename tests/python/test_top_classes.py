"""The screen must not change a bit of the search's results."""

import mxnet as mx
import numpy as np
import pytest

import modes
import mxop_ext
from records.top_classes import reference
from screen_cases import KINDS, arrays, require_screen

pytestmark = pytest.mark.kernel

UNSCREENED_ROWS = 16


@pytest.fixture(autouse=True)
def _on_a_screen():
    require_screen()


def search(data, weight, k, **options):
    """Returns the results, which must be those of the float32 product on a few rows at a time."""
    weight = modes.to_nd(weight)

    def results(rows):
        return [a.asnumpy() for a in mxop_ext.top_classes(modes.to_nd(rows), weight, k, **options)]

    got = results(data)
    parts = [results(data[n : n + UNSCREENED_ROWS]) for n in range(0, len(data), UNSCREENED_ROWS)]
    for screened, plain in zip(got, zip(*parts)):
        np.testing.assert_array_equal(screened, np.concatenate(plain))
    return got


@pytest.mark.parametrize(
    "shape",
    [
        (40, 1, 500),
        (131, 65, 3001),
        *(pytest.param(s, marks=pytest.mark.slow) for s in [(19, 512, 6000), (17, 4096, 1500)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_what_float32_finds(kind, shape):
    data, weight = arrays(kind, *shape)
    weight[50 : 50 + len(data)] += 3 * data  # These raise the bars early, so the screen stays on.
    weight[-len(data) :] = weight[50 : 50 + len(data)] * (1 + 1e-3 * np.sin(np.arange(shape[1])))
    for k in (1, 3):
        cosines, _ = search(data, weight, k)
        expected, _ = reference(data.astype(float), weight.astype(float), k)
        np.testing.assert_allclose(cosines, expected, atol=4e-7 * np.sqrt(shape[1]))


def test_equal_centres_tie_whether_or_not_their_block_is_screened():
    data, weight = arrays("random", 128, 64, 3000)
    for first in (0, 1500, 2872):
        weight[first : first + 128] = data
    _, classes = search(data, weight, 3)
    np.testing.assert_array_equal(classes, np.arange(128)[:, None] + [0, 1500, 2872])


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"sub_centers": 3}, "float32"), ({"precision": "int8"}, "float32"), ({}, "float16")],
    ids=str,
)
def test_with_other_options_and_a_short_last_walk(options, dtype):
    data, weight = (array.astype(dtype) for array in arrays("random", 261, 64, 2400))
    wide = data.astype(float), weight.astype(float)
    _, expected = reference(*wide, 2, sub_centers=options.get("sub_centers", 1))
    np.testing.assert_array_equal(search(data, weight, 2, **options)[1], expected)


@pytest.mark.parametrize("fault", [np.nan, np.inf, 3e38])
def test_a_bad_centre_shows_in_every_row(fault):
    data, weight = arrays("random", 128, 64, 3000)
    weight[2900, 3:5] = fault
    cosines, classes = search(data, weight, 1)
    assert np.isnan(cosines).all()
    assert (classes == -1).all()


def test_a_bad_row_shows_in_itself_and_zeros_have_a_cosine_of_zero():
    data, weight = arrays("crowded", 128, 64, 3000)
    data[0, 0], data[1], data[2], weight[2900] = np.nan, 0, -data[2], 0
    cosines, classes = search(data, weight, 1)
    assert classes[:3, 0].tolist() == [-1, 0, 2900]
    np.testing.assert_array_equal(cosines[:3, 0], [np.nan, 0, 0])
    assert np.isfinite(cosines[3:]).all()


def test_a_symbol_makes_its_gallery():
    results = mx.sym.Group(mxop_ext.top_classes(mx.sym.var("data"), k=2, num_classes=7))
    assert results.infer_shape(data=(3, 5))[:2] == ([(3, 5), (7, 5)], [(3, 2)] * 2)
