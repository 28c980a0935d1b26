"""Gluon blocks built on the plugin's operators."""

from .class_margins import ClassMarginFace, margins_from_counts
from .curricular_face import CurricularFace
from .elastic_face import ElasticFace
from .heads import AmSoftmax, ArcFace, CosFace, MarginSoftmaxLoss, SphereFace
from .layers import OrthogonalDense
from .margins import Batch, Margin, Terms
from .partial_fc import PartialFC
from .quality_heads import AdaFace, MagFace
from .sub_center import SubCenterArcFace
from .trainer import Trainer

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
