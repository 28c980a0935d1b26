"""The sharded head against NumPy and against one process, and the errors that ranks survive."""

import contextlib
import gc
import io
import time
from unittest import mock

import mxnet as mx
import numpy as np
from mxnet.contrib.amp.amp import bfloat16

import mxop_ext
from checks import assert_close, widen
from mpi.common import (
    CLASSES,
    DIM,
    LAST,
    RANK,
    SIZE,
    WORLD,
    own,
    own_centres,
    problem,
    raises,
    sharded,
    to_nd,
)
from mpi.launch import PATIENCE
from mpi.traffic import NOTES_PER_PEER, SUMMARY, CountingComm
from mxop_ext._mxnet import autograd
from mxop_ext.distributed import (
    RankError,
    broadcast_parameters,
    sum_gradients,
)
from mxop_ext.gluon import MarginSoftmaxLoss
from mxop_ext.gluon.centres.summaries import Summarizer
from mxop_ext.training import replicas
from records.margin_softmax_loss import RECORD, reference, reference_gradients, to_bfloat16

COUNTS = [4, 1, 3][:SIZE]
ROWS, MINE = sum(COUNTS), own(COUNTS)
ON_LAST = f"(on rank {LAST})"


def assert_part(got, expected, part, epsilons=RECORD.epsilons):
    """Compares within the whole array, whose largest element sets the tolerance."""
    whole = np.array(expected, got.dtype)
    assert got.shape == whole[part].shape
    whole[part] = got.asnumpy()
    assert_close(whole, expected, epsilons)


def step(head, data, label, loss_grad):
    data = to_nd(data)
    data.attach_grad()
    with mx.autograd.record():
        outputs = head(data, to_nd(label))
    loss, *pred = outputs if isinstance(outputs, tuple) else (outputs,)
    loss.backward(to_nd(loss_grad.astype(loss.dtype)))
    return loss, pred, data.grad


def compare(inputs, counts=COUNTS, layout=None, **options):
    data, weight, label = inputs
    layout = layout or {}
    mine = own(counts, layout.get("comm", WORLD).rank)
    loss_grad = np.random.default_rng(1).standard_normal(len(data)).astype("float32")
    head = sharded(weight, return_pred=True, **layout, **options)
    loss, [pred], data_grad = step(head, data[mine], label[mine], loss_grad[mine])

    wide = [data.astype("float64"), weight.astype("float64"), label]
    expected_loss, expected_pred = reference(*wide, return_pred=True, **options)
    expected_grads = reference_gradients(widen([loss_grad]), *wide, **options)
    assert (loss.dtype, pred.dtype) == (np.promote_types(data.dtype, "float32"), label.dtype)
    assert_part(loss, expected_loss, mine)
    counted = label[mine] != options.get("ignore_label", -1)
    np.testing.assert_array_equal(pred.asnumpy()[counted], expected_pred[mine][counted])
    # float16 adds one rounding of each shard's part, and one of their sum.
    epsilons = SIZE + 1 if data.dtype == "float16" else RECORD.epsilons
    assert_part(data_grad, expected_grads[0], mine, epsilons)
    assert_part(head.weight.grad(), expected_grads[1], own_centres(head), epsilons)


def check_margins_and_types():
    for dtype in ("float32", "float64"):
        compare(problem(ROWS, dtype=dtype), m2=0.5)
        compare(problem(ROWS, dtype=dtype), m3=0.35, scale=30.0)
    for fallback in ("monotone", "linear", "easy", "none"):
        data, weight, label = problem(ROWS)
        data[::2] = 0.1 * data[::2] - weight[label[::2]]
        compare((data, weight, label), m1=1.1, m2=0.5, m3=0.1, scale=8.0, fallback=fallback)
    for dtype in ("int64", "float16", "float32", "float64"):
        compare((data, weight, label.astype(dtype)), m2=0.5)


def check_unequal_shards_and_one_without_a_positive():
    data, weight, label = problem(ROWS)
    sizes = [1, 10] if SIZE == 2 else [1, 8, 2]
    for labels in (label, np.zeros_like(label), np.full_like(label, CLASSES - 1)):
        compare((data, weight, labels), layout={"shard_sizes": sizes}, m2=0.5)
    compare(problem(ROWS, classes=SIZE), m2=0.5)


def check_messages_too_large_to_be_buffered():
    counts = [4000 + rank for rank in range(SIZE)]
    compare(problem(sum(counts)), counts, m2=0.5)


def check_ignored_rows():
    data, weight, label = problem(ROWS)
    for ignored in (-1, 2, 1000):
        label[::2] = ignored
        compare((data, weight, label), m2=0.5, ignore_label=ignored)


def check_sample_weight():
    data, weight, label = problem(ROWS)
    weights = np.linspace(0, 2, ROWS)
    head = sharded(weight, m2=0.5)

    def weighted(*inputs):
        return head(*inputs, to_nd(weights[MINE, None]))

    loss, _, data_grad = step(weighted, data[MINE], label[MINE], np.ones(COUNTS[RANK]))
    expected_grads = reference_gradients([weights], data, weight, label, m2=0.5)
    assert_part(loss, weights * reference(data, weight, label, m2=0.5)[0], MINE)
    assert_part(data_grad, expected_grads[0], MINE)
    assert_part(head.weight.grad(), expected_grads[1], own_centres(head))
    with raises(mx.MXNetError, f"sample_weight must be float64 of shape...(9,) {ON_LAST}"):
        head(to_nd(data[MINE]), to_nd(label[MINE]), to_nd(np.ones(9)) if RANK == LAST else None)


def check_ranks_without_rows():
    with mx.np_shape():
        compare(problem(5), [0, 5, 0][:SIZE], m2=0.5)
        compare(problem(0), [0] * SIZE, m2=0.5)


def check_part_of_the_world():
    comm = WORLD.Split(RANK == LAST, -RANK)
    counts = COUNTS[: comm.size]
    compare(problem(sum(counts), seed=int(RANK == LAST)), counts, {"comm": comm}, m2=0.5)


def check_options_against_one_process():
    for options in (
        {"label_smoothing": 0.1},
        {"sub_centers": 3},
        {"sub_centers": 2, "label_smoothing": 0.2},
    ):
        data, weight, label = problem(ROWS, sub_centers=options.get("sub_centers", 1))
        options.update(m2=0.5, return_pred=True)
        loss_grad, centres = np.linspace(-1, 2, ROWS), to_nd(weight)
        centres.attach_grad()

        def whole(x, y, centres=centres, options=options):
            return mxop_ext.margin_softmax_loss(x, centres, y, **options)

        expected_loss, [expected_pred], expected_grad = step(whole, data, label, loss_grad)
        head = sharded(weight, **options)
        loss, [pred], data_grad = step(head, data[MINE], label[MINE], loss_grad[MINE])
        assert_part(loss, expected_loss.asnumpy(), MINE)
        assert_part(pred, expected_pred.asnumpy(), MINE)
        assert_part(data_grad, expected_grad.asnumpy(), MINE)
        assert_part(head.weight.grad(), centres.grad.asnumpy(), own_centres(head))


def check_narrow_types():
    compare(problem(ROWS, dtype="float16"), m2=0.5, scale=8.0)
    data, weight, label = problem(ROWS, dtype="float32")
    options = {"m2": 0.5, "precision": "bfloat16"}
    expected = mxop_ext.margin_softmax_loss(*map(to_nd, (data, weight, label)), **options)
    loss = sharded(weight, **options)(to_nd(data[MINE]), to_nd(label[MINE]))
    assert_part(loss, expected.asnumpy(), MINE)


def check_sampling():
    data, weight, label = problem(ROWS, classes=60)
    label %= 12  # Rank 0 has all the positives.
    head = sharded(weight, sample_rate=0.1, m2=0.5, scale=8.0, return_pred=True)
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd", {"momentum": 0.9, "wd": 0.1})
    loss_grad = np.linspace(1, 2, ROWS)

    loss, _ = head(to_nd(data[MINE]), to_nd(label[MINE]))
    assert_part(loss, reference(data, weight, label, m2=0.5, scale=8.0)[0], MINE)

    loss, [pred], data_grad = step(head, data[MINE], label[MINE], loss_grad[MINE])
    assert head.weight.grad().stype == "row_sparse"
    local = head.weight.grad().indices.asnumpy()
    positives = set(label) & set(head.classes)
    assert len(local) == max(len(head.classes) // 10, len(positives))
    used = np.concatenate(WORLD.allgather(local + head.classes.start))
    assert set(label) <= set(used)
    subset = [data, weight[used], np.searchsorted(used, label)]
    expected_loss, best = reference(*subset, m2=0.5, scale=8.0, return_pred=True)
    expected_grads = reference_gradients([loss_grad], *subset, m2=0.5, scale=8.0)
    weight_grad = np.zeros_like(weight)
    weight_grad[used] = expected_grads[1]
    assert_part(loss, expected_loss, MINE)
    assert_part(pred, used[best], MINE)
    assert_part(data_grad, expected_grads[0], MINE)
    assert_part(head.weight.grad(), weight_grad, own_centres(head))

    trainer.step(ROWS)
    changed = (head.weight.data().asnumpy() != weight[own_centres(head)]).any(axis=1)
    np.testing.assert_array_equal(np.flatnonzero(changed), local)


def check_gradient_requests():
    data, weight, label = problem(ROWS)
    expected = reference_gradients([np.ones(ROWS)], data, weight, label)
    for requests in (("add", "add"), ("null", "write"), ("write", "null")):
        head, rows = sharded(weight), to_nd(data[MINE])
        rows.attach_grad(requests[0])
        head.weight.grad_req = requests[1]
        with mx.autograd.record():
            loss = head(rows, to_nd(label[MINE]))
        loss.backward(retain_graph=True)
        loss.backward()
        times = 2 if "add" in requests else 1
        if requests[0] != "null":
            assert_part(rows.grad, times * expected[0], MINE)
        if requests[1] != "null":
            assert_part(head.weight.grad(), times * expected[1], own_centres(head))
    head = sharded(weight, sample_rate=0.99)  # Which rounds up to all classes.
    head.weight.grad_req = "add" if RANK == LAST else "write"
    for _ in range(2):
        step(head, data[MINE], label[MINE], np.ones(COUNTS[RANK]))
    assert head.weight.grad().stype == "row_sparse"
    assert_part(head.weight.grad(), (1 + (RANK == LAST)) * expected[1], own_centres(head))


def check_a_rank_whose_rows_want_no_gradient():
    data, weight, label = problem(ROWS)
    head, rows = sharded(weight), to_nd(data[MINE])
    if RANK != LAST:
        rows.attach_grad()
    with mx.autograd.record():
        loss = head(rows, to_nd(label[MINE]))
    loss.backward()
    if RANK != LAST:
        assert_part(rows.grad, reference_gradients([np.ones(ROWS)], data, weight, label)[0], MINE)


def check_backward_passes_in_different_orders():
    problems = [problem(ROWS, seed=seed) for seed in range(3)]
    heads = [sharded(weight) for _, weight, _ in problems]
    with mx.autograd.record():
        losses = [h(to_nd(x[MINE]), to_nd(y[MINE])) for h, (x, _, y) in zip(heads, problems)]
    for loss in losses[RANK:] + losses[:RANK]:
        loss.backward()
    for head, inputs in zip(heads, problems):
        expected = reference_gradients([np.ones(ROWS)], *inputs)[1]
        assert_part(head.weight.grad(), expected, own_centres(head))


def check_nan_stays_in_its_row():
    data, weight, label = problem(ROWS)
    data[0, 0] = np.nan
    loss, pred = sharded(weight, return_pred=True)(to_nd(data[MINE]), to_nd(label[MINE]))
    first = (np.arange(ROWS) == 0)[MINE]
    np.testing.assert_array_equal(np.isnan(loss.asnumpy()), first)
    np.testing.assert_array_equal(pred.asnumpy() == -1, first)


@mx.util.use_np
def check_numpy_arrays():
    data, weight, label = problem(ROWS, dtype="float32")
    head, rows = sharded(weight), mx.np.array(data[MINE])
    rows.attach_grad()
    with mx.autograd.record():
        loss = head(rows, mx.np.array(label[MINE]))
    loss.backward()
    assert isinstance(loss, mx.np.ndarray)
    expected = reference_gradients([np.ones(ROWS)], *widen([data, weight, label]))
    assert_part(rows.grad, expected[0], MINE)
    assert_part(head.weight.grad(), expected[1], own_centres(head))


def check_training_with_a_backbone():
    """Nothing waits between backward and step, so the engine has the update queued meanwhile."""

    def train(head, rows, seed, distributed):
        mx.random.seed(seed)
        backbone = mx.gluon.nn.Dense(DIM, in_units=DIM, dtype="float64")
        backbone.initialize(mx.init.Normal(1))
        backbone.hybridize()
        if distributed:
            broadcast_parameters(backbone.collect_params())
        trainers = [
            mx.gluon.Trainer(block.collect_params(), "sgd", {"momentum": 0.9})
            for block in (head, backbone)
        ]
        for batch in range(4):
            data, _, label = problem(ROWS, seed=batch)
            with mx.autograd.record():
                loss = head(backbone(to_nd(data[rows])), to_nd(label[rows]))
            loss.backward()
            trainers[0].step(ROWS)
            if distributed:
                sum_gradients(backbone.collect_params())
            trainers[1].step(ROWS)
        return backbone.weight.data(), head.weight.data()

    weight = problem(ROWS)[1]
    single = mxop_ext.gluon.ArcFace(CLASSES, in_units=DIM, scale=8.0, dtype="float64")
    single.initialize()
    single.weight.set_data(to_nd(weight))
    expected = train(single, slice(None), 0, False)
    head = sharded(weight, m2=0.5, scale=8.0)
    layer, centres = train(head, MINE, RANK, True)
    assert_part(layer, expected[0].asnumpy(), slice(None))
    assert_part(centres, expected[1].asnumpy(), own_centres(head))
    assert len(set(WORLD.allgather(layer.asnumpy().tobytes()))) == 1


def check_traffic_is_the_documented_one_whatever_the_classes():
    rows = COUNTS[RANK]
    expected = (SIZE - 1) * rows * (8 * DIM + 8 + 8 * SUMMARY)
    expected += (ROWS - rows) * (8 * DIM + 8 * SUMMARY)
    for classes in (CLASSES, 1000):
        data, weight, label = problem(ROWS, classes)
        head = sharded(weight)
        link = head.weight.ranks.link
        mx.nd.waitall()
        with mock.patch.object(link, "comm", CountingComm(link.comm)) as counted:
            step(head, data[MINE], label[MINE], np.ones(rows))
            mx.nd.waitall()
        assert counted.array_bytes == expected
        assert counted.note_bytes <= NOTES_PER_PEER * (SIZE - 1)


def check_steps_leave_nothing_behind():
    compare(problem(ROWS))
    gc.collect()
    mx.nd.waitall()
    # MXNet's thread lets go of the last pass only after it has reported it done.
    deadline = time.monotonic() + PATIENCE / 4
    while autograd._recorded and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not autograd._recorded


def check_shards_start_different_and_reproducibly():
    def start(initializer=None, **options):
        mx.random.seed(7)
        head = MarginSoftmaxLoss(4 * SIZE, in_units=DIM, comm=WORLD, **options)
        head.initialize(initializer or mx.init.Normal())
        return head.weight.data().asnumpy(), mx.nd.random.uniform().asscalar()

    centres = start()[0]
    assert len(np.unique(np.concatenate(WORLD.allgather(centres)), axis=0)) == 4 * SIZE
    np.testing.assert_array_equal(start()[0], centres)
    next_number = start(shard_sizes=[1] * LAST + [3 * SIZE + 1])[1]
    assert len(set(WORLD.allgather(next_number))) == 1
    assert (start(mx.init.Constant(3))[0] == 3).all()
    assert (start(weight_initializer="ones")[0] == 1).all()


def check_broadcast_to_a_convolution_that_has_run():
    layer, images = mx.gluon.nn.Conv2D(16, 3, use_bias=False), mx.nd.ones((1, 16, 3, 3))
    layer.initialize(mx.init.Constant(RANK + 1))
    layer(images).wait_to_read()
    broadcast_parameters(layer.collect_params())
    np.testing.assert_array_equal(layer(images).asnumpy(), 16 * 9)


def check_bfloat16_embeddings_and_a_sampled_head_outside_training():
    data, weight, label = problem(ROWS, dtype="float32")
    data, head = to_bfloat16(data), sharded(weight, sample_rate=0.5)
    own_data = mx.nd.array(data[MINE])
    own_data.attach_grad()
    with mx.autograd.record(train_mode=False):
        loss = head(mx.nd.amp_cast(own_data, dtype=bfloat16), to_nd(label[MINE]))
    loss.backward()
    wide = [data, *widen([weight]), label]
    grads = reference_gradients([np.ones(ROWS)], *wide)
    assert_part(loss, reference(*wide)[0], MINE)
    assert_part(own_data.grad, grads[0], MINE, RECORD.epsilons + 2**16)  # One bfloat16 rounding.
    assert_part(head.weight.grad(), grads[1], own_centres(head))


def check_replicas():
    params = mx.gluon.ParameterDict()
    for index, dtype in enumerate(["float16", "float32", "float32", "float32", "float64"]):
        params.get(f"p{index}", shape=(2, 1 + index), dtype=dtype, init=mx.init.Constant(RANK + 1))
    params.get("mean", shape=(3,), grad_req="null", init=mx.init.Constant(RANK + 1))
    params.initialize()
    trained = list(params.values())[:-1]
    for param in trained:
        param.grad()[:] = (RANK + 1) * np.arange(param.data().size).reshape(param.shape)
    with mock.patch.object(replicas, "_BUCKET_ELEMENTS", 10):
        sum_gradients([*params.values(), trained[1]])
        broadcast_parameters(params)
    for param in trained:
        grad = param.grad().asnumpy().ravel()
        np.testing.assert_array_equal(grad, sum(range(SIZE + 1)) * np.arange(grad.size))
    assert all((param.data().asnumpy() == 1).all() for param in params.values())

    with raises(ValueError, "the number of parameters must be the same on all ranks, got 5 on"):
        sum_gradients(trained[: 5 - (RANK == LAST)])
    with raises(ValueError, "sum_gradients: params must be the same on all ranks, got '5 arrays"):
        sum_gradients([param.grad() for param in trained[: 5 - (RANK == LAST)]])
    with raises(ValueError, "which is a shard of the class centres"):
        sum_gradients(sharded(problem(1)[1]).collect_params())
    with raises(TypeError, "params must be a dictionary or list of Parameters...got Dense"):
        broadcast_parameters(mx.gluon.nn.Dense(1))
    sparse = mx.gluon.nn.Embedding(3, 2, sparse_grad=True)
    sparse.initialize()
    with mx.autograd.record():
        rows = sparse(mx.nd.array([0, 2] if RANK == LAST else [0]))
    rows.backward()
    sum_gradients(sparse.collect_params())
    assert sparse.weight.grad().indices.asnumpy().tolist() == [0, 2]
    assert sparse.weight.grad().data.asnumpy().tolist() == [[SIZE, SIZE], [1, 1]]


def check_one_ranks_bad_call_raises_on_all():
    data, weight, label = problem(2)
    head, good = sharded(weight), [to_nd(data), to_nd(label)]
    rule = "MarginSoftmaxLoss: label must be an integer in [0, 11) or ignore_label (-1), got "
    for position, bad, text in [
        (1, to_nd(np.int32([0, 11])), rule + "11 at row 1"),
        (1, to_nd(np.int64([2**32, 0])), rule + "4294967296 at row 0"),
        (1, mx.nd.array([0, -2]), rule + "-2 at row 1"),
        (1, mx.nd.array([0.5, 0]), rule + "0.5 at row 0"),
        (1, mx.nd.array([0, np.nan]), rule + "nan at row 1"),
        (1, mx.nd.zeros(3), "label must have shape (batch,) = (2,), got (3,)"),
        (1, mx.nd.zeros(2, dtype="uint8"), "float32 or float64, got uint8"),
        (0, mx.nd.ones((2, 4)), "data must have shape (batch, 5), got (2, 4)"),
        (0, data, "must be a dense NDArray or an mx.np.ndarray, got numpy.ndarray"),
    ]:
        inputs = [bad if (RANK, i) == (LAST, position) else x for i, x in enumerate(good)]
        with raises(mx.MXNetError, f"{text} {ON_LAST}"):
            head(*inputs)
    with raises(mx.MXNetError, "label must have a type that holds all 2050 classes exactly"):
        sharded(problem(1, classes=2050)[1])(good[0], good[1].astype("float16"))
    with raises(ValueError, f"data's type must be the same...; 'float32' on rank {LAST}"):
        head(good[0].astype("float32") if RANK == LAST else good[0], good[1])
    with raises(RankError, f"MXNetError on rank {LAST}: ...non-convertible"):
        head(mx.nd.dot(mx.nd.linalg.inverse(to_nd(np.eye(2) * (RANK != LAST))), good[0]), good[1])
    scope = mx.autograd.record if RANK == LAST else mx.autograd.train_mode
    with raises(ValueError, "autograd.is_recording() must be the same on all ranks"), scope():
        head(*good)
    other = sharded(weight)
    with raises(RankError, "the ranks are out of step: calling head"):
        (other if RANK == LAST else head)(*good)
    with raises(RankError, f"the ranks are out of step: ...; sum_gradients on rank {LAST}"):
        sum_gradients([]) if RANK == LAST else head(*good)
    summarize = mock.Mock(side_effect=MemoryError("no room")) if RANK == LAST else Summarizer._run
    with (
        mock.patch.object(Summarizer, "_run", summarize),
        raises(RankError, f"MarginSoftmaxLoss: MemoryError on rank {LAST}: no room"),
    ):
        head(*good)
    assert_part(head(*good), reference(data, weight, label)[0], slice(None))


def check_one_ranks_bad_head_raises_on_all():
    for options, kind, text in [
        ({"num_classes": 12}, ValueError, f"num_classes must be the same...; 12 on rank {LAST}"),
        ({"m2": 0.5}, ValueError, "m2 must be the same on all ranks"),
        ({"num_classes": 1}, ValueError, f"num_classes must be an integer >= {SIZE}, got 1"),
        ({"in_units": -1}, ValueError, "in_units must be an integer >= 0, got -1"),
        ({"sample_rate": 0}, ValueError, "sample_rate must be a number in (0, 1], got 0"),
        ({"shard_sizes": [11]}, ValueError, f"shard_sizes must be {SIZE} integers >= 1"),
        ({"shard_sizes": [0] * LAST + [11]}, ValueError, "shard_sizes must be"),
        ({"shard_sizes": [1] * SIZE}, ValueError, "that add up to num_classes (11), got [1, 1"),
        ({"m3": mx.nd.ones(2)}, TypeError, "m3 must be a number, got NDArray"),
        ({"scale": -1}, RankError, "scale must be a finite number in (0, 1e+30], got -1"),
        ({"num_classes": 10**8, "in_units": 512}, ValueError, "at most 4194303 classes"),
    ]:
        with raises(kind, text):
            changes = options if RANK == LAST else {}
            MarginSoftmaxLoss(**{"num_classes": CLASSES, "in_units": DIM, "comm": WORLD, **changes})


def check_one_ranks_failure_in_the_backward_pass_raises_on_all():
    data, weight, label = problem(2)
    run_graph = Summarizer._run

    def failing(*arguments):
        [sums] = run_graph(*arguments)
        copy = sums.detach().copy()
        autograd.record([sums], copy, mock.Mock(side_effect=MemoryError("no room")))
        return [copy]

    head, printed = sharded(weight), io.StringIO()
    with (
        mock.patch.object(Summarizer, "_run", failing if RANK == LAST else run_graph),
        contextlib.redirect_stderr(printed),
        raises(mx.MXNetError, "CustomFunction"),
    ):
        step(head, data, label, np.ones(2))
        mx.nd.waitall()
    told = f"MarginSoftmaxLoss: RuntimeError on rank {LAST}: the backward pass stopped"
    assert ("MemoryError: no room" if RANK == LAST else told) in printed.getvalue()
    compare(problem(ROWS))
