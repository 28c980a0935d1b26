"""Operators as ONNX nodes: ours, and those of MXNet's that it refuses or gets wrong."""

from . import (  # noqa: F401  Each registers its translations.
    arithmetic,
    detection,
    indexing,
    layers,
    normalization,
    pooling,
    products,
    recurrent,
    shapes,
)
