"""Gluon blocks built on the plugin's operators, and the trainer for them."""

from ..training.trainer import Trainer
from .head import MarginSoftmaxLoss
from .layers import OrthogonalDense
from .margins.ada_face import AdaFace
from .margins.base import Batch, Margin, Terms
from .margins.class_margins import ClassMarginFace, margins_from_counts
from .margins.curricular_face import CurricularFace
from .margins.elastic_face import ElasticFace
from .margins.fixed import AmSoftmax, ArcFace, CosFace, PartialFC, SphereFace
from .margins.mag_face import MagFace
from .margins.sub_center import SubCenterArcFace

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
