"""The heads that the example can train with, by name."""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np

from face_data import TrainingSet
from mxop_ext import gluon

EMBEDDING_SIZE = 128
# With few classes, the papers' scale of 64 saturates the softmax.
SCALE = 16.0

_HEADS: dict[str, Callable[..., gluon.MarginSoftmaxLoss]] = {
    "softmax": gluon.MarginSoftmaxLoss,
    "arcface": gluon.ArcFace,
    "cosface": gluon.CosFace,
    "sphereface": gluon.SphereFace,
    "amsoftmax": gluon.AmSoftmax,
    "subcenter": gluon.SubCenterArcFace,
    "adaface": gluon.AdaFace,
    "magface": gluon.MagFace,
    "curricularface": gluon.CurricularFace,
    "elasticface": gluon.ElasticFace,
    "elasticface-cos": functools.partial(gluon.ElasticFace, form="cos"),
    "classmargin": gluon.ClassMarginFace,
}

NAMES = list(_HEADS)


def make_head(name: str, faces: TrainingSet, **options: Any) -> gluon.MarginSoftmaxLoss:
    """Returns a head that gives losses and predictions. `options` are those of any head."""
    classes: Any = faces.people
    if name == "classmargin":  # A data set's labels may skip a class.
        classes = gluon.margins_from_counts(np.maximum(faces.counts(), 1))
    head = _HEADS[name](classes, in_units=EMBEDDING_SIZE, return_pred=True, **options)
    head.scale = SCALE
    return head
