"""Writes a backbone as an ONNX model that has been checked against MXNet."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from ._files import replacing
from ._mxnet.onnx.backbone import Backbone
from .data._images import checked_size

_CALLER = "export_onnx"
# Of an embedding's length, which moves no cosine by more. Rounding leaves about a thousandth of it.
_TOLERANCE = 1e-3
# Neither is the size at which the graph is translated, so a size that it has kept is found.
_BATCHES = (1, 3)


def export_onnx(
    backbone: mx.gluon.HybridBlock, path: str | os.PathLike[str], size: int | tuple[int, int]
) -> float | None:
    """Writes a backbone as an ONNX model for any batch size. If that fails, an earlier file stays.

    The model has one input, ``data``, of float32 RGB levels from 0 to 255 in the shape
    (N, 3, H, W). Its one output, ``embedding``, is the backbone's as (N, D). InsightFace's
    ``ArcFaceONNX`` gives it those levels as they are. InsightFace 2.1's ``get_model`` picks that
    class for a square size from 112 on that is a multiple of 16, except 192.

    Args:
        backbone: A ``HybridBlock`` or ``SymbolBlock`` that takes such images. It may be on any
            contexts, of any floating type or made under AMP, and is left unchanged. The model has
            the values from its first context, and computes in float32.
        path: The file.
        size: (height, width), or one number for both.

    Returns:
        The largest distance between onnxruntime's and MXNet's float32 embedding of a random image,
        relative to the embedding's length. None if onnxruntime is not installed.

    Raises:
        ValueError: If the backbone cannot take that size or any batch size, or if a parameter or
            an embedding is not finite.
        NotImplementedError: If an operator has no translation.
        RuntimeError: If onnxruntime cannot run the model, or that distance is above 0.001.
        ImportError: If onnx is not installed.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile
        >>> net = mx.gluon.nn.Dense(8, in_units=3 * 16 * 16)
        >>> net.initialize()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mxop_ext.export_onnx(net, f"{folder}/model.onnx", 16) < 1e-5
        True
    """
    from ._mxnet.onnx.recognizer import recognizer  # Only now is onnx needed.

    if not isinstance(backbone, mx.gluon.HybridBlock):
        raise TypeError(
            f"{_CALLER}: backbone must be a HybridBlock or a SymbolBlock, "
            f"got {type(backbone).__name__}"
        )
    if (sides := checked_size(_CALLER, size)) is None:
        raise ValueError(f"{_CALLER}: size must be an integer >= 1 or (height, width), got None")
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # A rename would put a file in a device's place.
        raise OSError(f"{_CALLER}: cannot write {path}: it is not a regular file")

    net = Backbone(_CALLER, backbone)
    images = np.random.default_rng(0).integers(256, size=(max(_BATCHES), 3, *sides))
    batches = [images[:count].astype(np.float32) for count in _BATCHES]
    expected = _embeddings(net, batches)
    model, input_name = recognizer(net, sides, expected[0].shape[1])
    content = model.SerializeToString()
    difference = _compare(content, [{input_name: batch} for batch in batches], expected)
    try:
        with replacing(target.parent) as scratch:
            (scratch / target.name).write_bytes(content)
    except OSError as error:  # It names the temporary file, or for a full disk none.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    return difference


def _embeddings(net: Backbone, batches: list[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    """Returns MXNet's, if each image gets its own whatever the batch."""
    results: list[NDArray[np.float32]] = []
    advice = "A reshape must leave the batch size open, as (0, -1) does"
    for batch in batches:
        try:
            rows = net(batch)
        except mx.MXNetError as error:
            cause = str(error).strip().splitlines()[-1].removeprefix("MXNetError: ")
            raise ValueError(
                f"{_CALLER}: the backbone cannot take images of shape {batch.shape}: {cause}"
                + f". {advice}" * bool(results)
            ) from error
        if rows.ndim < 2 or len(rows) != len(batch):
            raise ValueError(
                f"{_CALLER}: the backbone must give a row for each image, got shape {rows.shape} "
                f"for {batch.shape}. {advice}"
            )
        if not np.isfinite(rows).all():
            raise ValueError(f"{_CALLER}: the backbone's embeddings are not finite")
        results.append(rows.reshape(len(rows), -1))
    if _difference(results[-1][:1], results[0]) > _TOLERANCE:
        raise ValueError(
            f"{_CALLER}: the backbone gives an image another embedding in another batch. {advice}"
        )
    return results


def _compare(content: bytes, inputs: list[Any], expected: list[NDArray[Any]]) -> float | None:
    try:
        import onnxruntime
    except ImportError:
        return None
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        results = [session.run(None, given)[0] for given in inputs]
    except Exception as error:  # Its errors have no base class of their own.
        raise RuntimeError(f"{_CALLER}: onnxruntime cannot run the model: {error}") from error
    difference = max(map(_difference, results, expected))
    if difference > _TOLERANCE:
        raise RuntimeError(
            f"{_CALLER}: onnxruntime's embeddings differ from MXNet's by {difference:.3g} of their "
            f"length, more than {_TOLERANCE:g}, so no model is written"
        )
    return difference


def _difference(got: NDArray[Any], wanted: NDArray[Any]) -> float:
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    exact = wanted.astype(np.float64)
    lengths = np.maximum(np.linalg.norm(exact, axis=1), np.finfo(np.float32).tiny)
    return float((np.linalg.norm(got - exact, axis=1) / lengths).max())
