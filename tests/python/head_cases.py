"""Heads with sub-centres or a margin for each sample, their batch, and what they must give."""

import dataclasses
import functools
from typing import Callable

import mxnet as mx
import numpy as np
import pytest

import checks
import head_references as ref
from mxop_ext import gluon

CLASSES, DIM = 4, 5
LABEL = np.int32([0, 3, -1, 1, 1, 2, 0, 3])
# On both sides of MagFace's bounds, and of AdaFace's clipping at the statistics that `make` sets.
LENGTHS = np.array([2, 15, 30, 45, 70, 100, 130, 500])
MARGINS = np.array([0.1, 0.5, 0.25, 0.4])
MEAN, STD, T = 50.0, 8.0, 0.3


@dataclasses.dataclass
class Case:
    make: Callable
    #: Takes data, weight, and those two at which everything without a gradient is held.
    loss: Callable


def fixed(target, **options):
    return lambda x, w, _: ref.cross_entropy(x, w, LABEL, target, **options)


def ada_face(x, w, held, h=0.333, max_length=np.inf):
    rows = held[0] * np.minimum(1, max_length / np.linalg.norm(held[0], axis=1))[:, None]
    target = ref.ada(rows, *ref.ada_statistics(rows, LABEL, MEAN, STD), h)
    return ref.cross_entropy(x, w, LABEL, target)


def curricular_face(x, w, held, **options):
    t = ref.curricular_t(*held, LABEL, T, options.get("sub_centers", 1))
    return ref.curricular_face(x, w, LABEL, t, **options)


def filtered(cosines, _):
    return np.where(cosines > 0.2, 0, cosines)


def of(kind, first=CLASSES, **options):
    return functools.partial(kind, first, **options)


MIXED = {"sub_centers": 2, "label_smoothing": 0.1}
CLIPPED = {"h": -0.1, "max_length": 60}
CASES = {
    "smoothed": Case(of(gluon.CosFace, **MIXED), fixed(ref.cos(0.35), **MIXED)),
    "sub-center": Case(of(gluon.SubCenterArcFace), fixed(ref.arc(0.5), sub_centers=3)),
    "ada": Case(of(gluon.AdaFace), ada_face),
    "ada-clipped": Case(of(gluon.AdaFace, **CLIPPED), functools.partial(ada_face, **CLIPPED)),
    "curricular": Case(of(gluon.CurricularFace), curricular_face),
    "curricular-mixed": Case(
        of(gluon.CurricularFace, **MIXED), functools.partial(curricular_face, **MIXED)
    ),
    "filtered": Case(
        of(gluon.ArcFace, interclass_threshold=0.2), fixed(ref.arc(0.5), others=filtered)
    ),
    "mag": Case(of(gluon.MagFace), lambda x, w, _: ref.mag_face(x, w, LABEL)),
    "mag-mixed": Case(
        of(gluon.MagFace, **MIXED), lambda x, w, _: ref.mag_face(x, w, LABEL, **MIXED)
    ),
    "elastic-arc": Case(of(gluon.ElasticFace, std=0), fixed(ref.arc(0.5))),
    "elastic-cos": Case(of(gluon.ElasticFace, std=0, form="cos"), fixed(ref.cos(0.35))),
    "class-arc": Case(of(gluon.ClassMarginFace, MARGINS), fixed(ref.arc(MARGINS[LABEL]))),
    "class-cos": Case(
        of(gluon.ClassMarginFace, MARGINS, form="cos"), fixed(ref.cos(MARGINS[LABEL]))
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def to_array(values):
    return (mx.np if mx.is_np_array() else mx.nd).array(values, dtype=values.dtype)


def make(case, dtype="float32", **options):
    head = case.make(**options)
    head.cast(dtype)
    head.initialize()
    weight = np.random.default_rng(0).standard_normal((sum(w.shape[0] for w in head.weights), DIM))
    head.set_centres(weight.astype(dtype))
    if isinstance(head, gluon.CurricularFace):
        head.t.data()[:] = T
    if isinstance(head, gluon.AdaFace):
        head.running_mean.data()[:], head.running_std.data()[:] = MEAN, STD
    return head


def make_data(dtype):
    data = np.random.default_rng(1).standard_normal((len(LABEL), DIM))
    return (data * (LENGTHS / np.linalg.norm(data, axis=1))[:, None]).astype(dtype)


def exported(head, folder, *inputs):
    head.hybridize()
    head(*map(to_array, inputs))
    head.export(f"{folder}/head")
    names = [f"data{i}" for i in range(len(inputs))]
    return mx.gluon.SymbolBlock.imports(
        f"{folder}/head-symbol.json", names, f"{folder}/head-0000.params"
    )


def whole(head, read=lambda weight: weight.data()):
    return np.concatenate([read(weight).asnumpy() for weight in head.weights])


def expected(case, data, head, sample_weight=1.0):
    arrays = [data.astype("float64"), whole(head).astype("float64")]

    def losses(moved):
        return case.loss(*moved, arrays) * sample_weight

    grads = [checks.central_differences(losses, arrays, i).sum(axis=0) for i in range(2)]
    return losses(arrays), *grads
