"""Gluon blocks built on the plugin's operators."""

from ..training.trainer import Trainer
from .layers import OrthogonalDense
from .margins.ada_face import AdaFace, MagFace
from .margins.base import Batch, Margin, Terms
from .margins.class_margins import ClassMarginFace, margins_from_counts
from .margins.curricular_face import CurricularFace
from .margins.elastic_face import ElasticFace
from .margins.fixed import AmSoftmax, ArcFace, CosFace, MarginSoftmaxLoss, SphereFace
from .margins.sub_center import SubCenterArcFace
from .partial_fc import PartialFC

__all__ = [
    "AdaFace",
    "AmSoftmax",
    "ArcFace",
    "Batch",
    "ClassMarginFace",
    "CosFace",
    "CurricularFace",
    "ElasticFace",
    "MagFace",
    "Margin",
    "MarginSoftmaxLoss",
    "OrthogonalDense",
    "PartialFC",
    "SphereFace",
    "SubCenterArcFace",
    "Terms",
    "Trainer",
    "margins_from_counts",
]
