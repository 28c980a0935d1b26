"""What every head has: an assignable margin and scale, topk and set_centres."""

import copy
import functools

import mxnet as mx
import numpy as np
import pytest

import checks
import head_references as ref
import modes
from head_cases import CLASSES, DIM, LABEL, make_data, whole
from modes import to_nd
from mxop_ext import gluon

TWO = [mx.cpu(0), mx.cpu(1)]
DATA, CENTRES = make_data("float32"), np.random.default_rng(0).standard_normal((CLASSES, DIM))
ROW = [np.float32([[0.6, 0.8]]), np.int32([0])]


def started(head, centres=CENTRES):
    head.initialize()
    head.set_centres(centres)
    return head


@pytest.mark.parametrize("layout", [{}, {"sample_rate": 0.9}, {"devices": TWO}], ids=str)
@pytest.mark.parametrize("flags", [{"active": False}, {}, {"static_alloc": True}], ids=str)
def test_an_assignment_takes_effect_at_the_next_call(layout, flags):
    head = started(gluon.ArcFace(2, margin=0, **layout), np.eye(2))
    head.hybridize(**flags)
    for margin, scale, loss in [(0, 64, 12.8), (0.5, 64, 42.0474), (0.5, 32, 21.0237)]:
        head.margin, head.scale = margin, scale
        assert (head.margin, head.scale) == (margin, scale)
        np.testing.assert_allclose(checks.evaluate(head, ROW)[0], loss, rtol=1e-5)
        np.testing.assert_allclose(head.logits(to_nd(ROW[0])).asnumpy(), scale * ROW[0], rtol=1e-6)


def with_margin(kind, name="margin", **options):
    return lambda size: kind(CLASSES, **{name: size}, **options)


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (with_margin(gluon.CosFace), 0.0, 0.3),
        (with_margin(gluon.SphereFace), 1.0, 1.5),
        (with_margin(gluon.AmSoftmax), 0.0, 0.3),
        (with_margin(gluon.SubCenterArcFace, sub_centers=1), 0.0, 0.3),
        (with_margin(gluon.AdaFace, rate=0), 0.0, 0.3),
        (with_margin(gluon.CurricularFace, rate=0), 0.0, 0.3),
        (with_margin(gluon.ElasticFace, std=0), 0.0, 0.3),
        (with_margin(gluon.ArcFace, m3=0.1), 0.0, 0.3),
        (with_margin(gluon.PartialFC, "m3", sample_rate=0.9), 0.0, 0.3),
        (with_margin(gluon.MarginSoftmaxLoss, "m2", m1=1.0, m3=0.0), 0.1, 0.3),
        (lambda m: gluon.MarginSoftmaxLoss(4, m1=m[0], m2=m[1], m3=m[2]), [1, 1, 1], [1.2, 0, 0.3]),
        (lambda m: gluon.MagFace(4, l_m=m[0], u_m=m[1]), [0, 0], [0.2, 0.6]),
        (gluon.ClassMarginFace, [0] * 4, [0.125, 0.5, 0.25, 0]),
    ],
)
def test_every_head_equals_one_that_was_made_with_the_margin(make, first, second):
    head = started(make(first))
    head.hybridize()
    before = checks.evaluate(head, [DATA, LABEL])
    head.margin = second
    np.testing.assert_array_equal(head.margin, second)
    after = checks.evaluate(head, [DATA, LABEL])
    np.testing.assert_array_equal(after, checks.evaluate(started(make(second)), [DATA, LABEL]))
    assert not np.allclose(after, before)


def test_bad_assignments_change_nothing():
    for head, name, value, kind, message in [
        (gluon.ArcFace(4), "margin", np.nan, mx.MXNetError, "m2 must be a finite number"),
        (gluon.ArcFace(4), "margin", [1, 2], TypeError, "m2 must be a number, got list"),
        (gluon.AmSoftmax(4), "s", 0, mx.MXNetError, "scale must be a finite number in"),
        (gluon.AdaFace(4), "margin", "big", ValueError, "margin must be a finite number"),
        (gluon.MagFace(4), "margin", [0.5, 0.1], ValueError, "u_m must be a finite number >= 0.5"),
        (gluon.MarginSoftmaxLoss(4, m2=1, m3=1), "margin", 0, ValueError, r"be \(m1, m2, m3\)"),
        (gluon.ClassMarginFace([1, 2]), "margin", [1], ValueError, "must have 2 numbers, got 1"),
    ]:
        before = getattr(head, name)
        with pytest.raises(kind, match=message):
            setattr(head, name, value)
        np.testing.assert_array_equal(getattr(head, name), before)


def parent_of(head, function):
    parent = modes.Block(function)
    parent.head = head
    parent.hybridize()
    return parent


@pytest.mark.parametrize(
    ("name", "value", "loss"), [("margin", 0.5, 42.0474), ("scale", 128, 25.6)]
)
@pytest.mark.parametrize("flags", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_an_assignment_reaches_every_cached_graph_around_the_head(name, value, loss, flags):
    head = started(gluon.ArcFace(2, margin=0), np.eye(2))
    parent = parent_of(head, head)
    blocks = [head, parent, parent_of(parent, parent)]
    blocks[-1].hybridize(**flags)
    for block in blocks:
        np.testing.assert_allclose(checks.evaluate(block, ROW)[0], 12.8, rtol=1e-5)
    setattr(head, name, value)
    for block in blocks:
        np.testing.assert_allclose(checks.evaluate(block, ROW)[0], loss, rtol=1e-5)


def test_an_assignment_reaches_a_block_that_has_the_head_for_no_child():
    head = started(gluon.ArcFace(2), np.eye(2))
    parent = modes.Block(lambda *inputs: head(*inputs))
    parent.params.update(head.collect_params())
    parent.hybridize()
    parent.infer_shape(*map(to_nd, ROW))  # Which already makes the graph.
    head.margin = 0
    np.testing.assert_allclose(checks.evaluate(parent, ROW)[0], 12.8, rtol=1e-5)


def test_an_assignment_reaches_the_copy_of_a_traced_parent():
    class Parent(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, *inputs):
            return self.head(*inputs)

    parent = Parent()
    parent.head = started(gluon.ArcFace(2), np.eye(2))
    parent.hybridize()
    parent.infer_shape(*map(to_nd, ROW))
    other = copy.deepcopy(parent)
    other.head.margin = 0
    np.testing.assert_allclose(checks.evaluate(other, ROW)[0], 12.8, rtol=1e-5)


def test_a_bad_first_batch_is_an_mxnet_error_too():
    head = gluon.ArcFace(12)
    head.initialize()
    with pytest.raises(mx.MXNetError, match=r"label must have shape \(batch,\) = \(4,\)"):
        head(mx.nd.ones((4, 2)), mx.nd.zeros(3))


def test_an_array_of_margins_refuses_a_change_in_place():
    for head in (gluon.MagFace(2), gluon.ClassMarginFace([0.1, 0.2])):
        with pytest.raises(ValueError, match="read-only"):
            head.margin[0] = 0


def test_assignments_reach_a_parent_of_class_margins_and_of_logits():
    head = started(gluon.ClassMarginFace([0, 0]), np.eye(2))
    parent = parent_of(head, head)
    checks.evaluate(parent, ROW)
    head.margin = 0.5
    np.testing.assert_allclose(checks.evaluate(parent, ROW)[0], 42.0474, rtol=1e-5)
    head = started(gluon.PartialFC(2), np.eye(2))
    parent = parent_of(head, head.logits)
    checks.evaluate(parent, ROW[:1])
    head.scale = 1
    np.testing.assert_allclose(checks.evaluate(parent, ROW[:1])[0], [[0.6, 0.8]], rtol=1e-6)
    with pytest.raises(TypeError, match="PartialFC: with sample_rate.*Hybridize the backbone"):
        checks.evaluate(parent_of(head, head), ROW)


@pytest.mark.parametrize("mode", ["imperative", "cached", "exported", "numpy"])
def test_topk_in_each_mode(mode, tmp_path):
    head = gluon.PartialFC(CLASSES, sub_centers=2)
    head.initialize()
    block = function = functools.partial(head.topk, k=3)
    data = mx.np.array(DATA) if mode == "numpy" else to_nd(DATA)
    if mode in ("cached", "exported"):
        block = parent_of(head, function)
    cosines, classes = block(data)
    if mode == "exported":
        block.export(f"{tmp_path}/top")
        files = f"{tmp_path}/top-symbol.json", ["data"], f"{tmp_path}/top-0000.params"
        cosines, classes = mx.gluon.SymbolBlock.imports(*files, ctx=data.ctx)(data)
    assert type(cosines) is type(classes) is type(data)
    wanted = ref.cosines(*checks.widen([DATA, whole(head)]), sub_centers=2)
    checks.assert_close(cosines.asnumpy(), -np.sort(-wanted)[:, :3], 16)
    np.testing.assert_array_equal(classes.asnumpy(), np.argsort(-wanted)[:, :3])
    assert classes.dtype == np.int32


@pytest.mark.parametrize("k", [0, 5, 1.5])
@pytest.mark.parametrize("devices", [None, TWO])
def test_topk_refuses_a_bad_k(k, devices):
    with pytest.raises(ValueError, match=rf"ArcFace: k must be an integer in \[1, 4\], got {k}"):
        started(gluon.ArcFace(CLASSES, devices=devices)).topk(to_nd(DATA), k)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, to_nd, mx.np.array])
@pytest.mark.parametrize("devices", [None, [*TWO, mx.cpu(0)]])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_set_centres_takes_the_whole_matrix_or_its_first_classes(convert, devices, dtype):
    head = gluon.ArcFace(6, sub_centers=2, devices=devices, dtype=dtype)
    head.initialize(mx.init.Constant(-1))
    matrix, wanted = np.arange(36.0).reshape(12, 3), np.full((12, 3), -1.0)
    for rows in (2, 6, 12, 8, 4):
        wanted[:rows] = matrix[:rows] + rows
        with mx.autograd.record():
            head.set_centres(
                convert(wanted[:rows].reshape(-1, 2, 3) if rows <= 6 else wanted[:rows])
            )
        np.testing.assert_array_equal(whole(head), wanted)
        assert whole(head).dtype == dtype


def test_set_centres_reaches_every_copy_and_refuses_what_does_not_fit():
    head = gluon.ArcFace(3, sub_centers=2, in_units=2)
    with pytest.raises(RuntimeError, match=r"ArcFace: call initialize\(\) before set_centres"):
        head.set_centres(np.ones((6, 2)))
    head.initialize(mx.init.Zero(), ctx=TWO)
    head.set_centres(np.ones((1, 2, 2)))
    for shape in [(8, 2), (6, 3), (0, 2), (12,)]:
        with pytest.raises(ValueError, match=r"the centres must be of shape \(1 to 6, 2\), got"):
            head.set_centres(np.zeros(shape))
    with pytest.raises(ValueError, match="whole classes of sub_centers = 2 rows, got 5"):
        head.set_centres(np.zeros((5, 2)))
    with pytest.raises(ValueError, match=r"Reshape them to \(2, 1, dim\) or to \(1, 2, dim\)"):
        head.set_centres(np.zeros((2, 2)))
    with pytest.raises(TypeError, match="the centres must be an array of real numbers"):
        head.set_centres("fc7_weight")
    assert [copy.asnumpy().sum() for copy in head.weight.list_data()] == [4, 4]


@pytest.mark.parametrize("convert", [np.asarray, to_nd])
@pytest.mark.parametrize("shape", [(30, 8), (20, 8), (21, 1, 8)], ids=str)
def test_one_row_for_each_class_starts_all_of_its_sub_centres(shape, convert):
    rows = np.random.default_rng(0).standard_normal((shape[0], 8)).astype("float32")
    heads = [gluon.SubCenterArcFace(30, devices=devices) for devices in (None, TWO)]
    for head in heads:
        head.initialize(mx.init.Zero())
        head.set_centres(convert(rows.reshape(shape)))
        assert head.topk(to_nd(rows))[1].asnumpy().ravel().tolist() == list(range(len(rows)))
    centres = whole(heads[0]).reshape(30, 3, 8)
    np.testing.assert_array_equal(whole(heads[1]), whole(heads[0]))
    np.testing.assert_array_equal(centres[: len(rows), 0], rows)
    distances = np.linalg.norm(centres[: len(rows), 1:] - rows[:, None], axis=2)
    np.testing.assert_allclose(distances / np.linalg.norm(rows, axis=1)[:, None], 0.01, rtol=1e-3)
    assert not centres[len(rows) :].any()


def test_sub_centres_that_start_from_one_row_move_apart():
    head = gluon.SubCenterArcFace(1, sub_centers=3)
    head.initialize()
    head.set_centres(np.eye(1, 8))
    samples = np.eye(1, 8) + 0.3 * np.random.default_rng(0).standard_normal((60, 8))
    with mx.autograd.record():
        logits = head.logits(to_nd(samples.astype("float32")))
    logits.backward()
    pulls = head.weight.grad().asnumpy()
    pulls /= np.linalg.norm(pulls, axis=1, keepdims=True)
    assert (pulls @ pulls.T)[np.triu_indices(3, 1)].max() < 0.5


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_set_centres_lasts_under_a_multi_precision_trainer(optimizer):
    head = started(gluon.ArcFace(CLASSES, dtype="float16"))
    settings = {"multi_precision": True, "learning_rate": 0}
    trainer = mx.gluon.Trainer(head.collect_params(), optimizer, settings)
    for centres in (CENTRES, -CENTRES[:2]):
        head.set_centres(centres)
        with mx.autograd.record():
            loss = head(to_nd(DATA), to_nd(LABEL))
        loss.backward()
        trainer.step(1)
    np.testing.assert_array_equal(whole(head), np.float16([*-CENTRES[:2], *CENTRES[2:]]))
