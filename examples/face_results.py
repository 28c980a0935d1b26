"""What a run leaves behind: its scores, a picture of them, and the backbone."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from face_backbones import cause_of
from face_data import SMALL, Faces, fitted
from face_model import DivergedError, Model
from mxop_ext.data import DataError, Verification, verify

_LUMA = (0.299, 0.587, 0.114)  # Pillow's weights of red, green and blue in grey.


def all_pairs(embeddings: NDArray[Any], labels: NDArray[Any]) -> Verification:
    """Scores every pair of rows."""
    rows = embeddings.reshape(len(labels), -1).astype(np.float64)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    first, second = np.triu_indices(len(rows), k=1)
    return Verification(2 - 2 * (rows @ rows.T)[first, second], labels[first] == labels[second])


def _small(faces: Faces) -> NDArray[np.uint8]:
    return np.stack([fitted(image.transpose(1, 2, 0).squeeze(), SMALL) for image in faces.images])


def report(model: Model, test: Faces, output: Path) -> None:
    """Prints the AUC on the test people, and saves the backbone and the picture."""
    learned = all_pairs(model.embed(test.images), test.labels)
    # Without the mean face, which all images share, the pixels make a fair baseline.
    known = model.faces.sample(min(len(model.faces), 1000), np.random.default_rng(0))
    pixels = all_pairs(_small(test) - _small(known).mean(axis=0), test.labels)
    print(f"Verifying {len(learned.same)} pairs of {test.people} unseen people:")
    print(f"  AUC {learned.auc:.3f} with the embeddings, {pixels.auc:.3f} with raw pixels")
    export(model.backbone, output)
    draw(learned, pixels, output / "verification.png")
    print(f"Saved verification.png, backbone-symbol.json and backbone-0000.params in {output}")


def score_pair_files(model: Model, folder: Path, shape: tuple[int, ...]) -> None:
    """Prints the result of each file such as lfw.bin. `shape` is that of the model's images."""

    def embed(images: mx.nd.NDArray) -> mx.nd.NDArray:
        if shape[0] == 1:
            luma = mx.nd.array(_LUMA, images.ctx).reshape((1, 3, 1, 1))
            images = (images * luma).sum(axis=1, keepdims=True)
        return model.backbone(images)

    size, batch_size = (shape[1], shape[2]), model.settings.batch_size
    for path in sorted(folder.glob("*.[bB][iI][nN]")):
        try:
            result = verify(embed, path, size=size, batch_size=batch_size, ctx=model.devices[0])
            print(f"{path.name}: {result}")
        except (DataError, OSError) as error:
            print(f"skipping {path.name}: {error}", file=sys.stderr)


def export(backbone: mx.gluon.HybridBlock, output: Path) -> None:
    """Replaces the exported backbone only once the new one is whole, and finite."""
    for name, parameter in backbone.collect_params().items():
        if not all(np.isfinite(copy.asnumpy()).all() for copy in parameter.list_data()):
            raise DivergedError(
                f"{name} is not finite, so any earlier backbone in {output} is kept"
            )
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as folder:
        try:
            backbone.export(f"{folder}/backbone")
            mx.model.load_checkpoint(f"{folder}/backbone", 0)  # MXNet misses a failed last write.
        except mx.MXNetError as error:
            raise OSError(
                f"the backbone could not be written to {output}, where any earlier one is kept. Is "
                f"the disk full? --resume tries again. ({cause_of(error)})"
            ) from None
        written = sorted(Path(folder).iterdir())
        for path in written:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in written:
            path.replace(output / path.name)


def draw(learned: Verification, pixels: Verification, path: Path) -> None:
    """Saves the ROC curves and the histograms of the learned angles."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, histograms = figure.subplots(1, 2)
    rates = np.linspace(0, 1, 1001)
    for name, result in (("embeddings", learned), ("raw pixels", pixels)):
        accepted = [result.tar_at(rate) for rate in rates]
        curves.plot(rates, accepted, label=f"{name}, AUC {result.auc:.3f}")
    curves.set(title="Verifying unseen people", xlabel="false accepts", ylabel="true accepts")
    angles = np.degrees(np.arccos(np.clip(1 - learned.distances / 2, -1, 1)))
    for name, chosen in (("same person", learned.same), ("two people", ~learned.same)):
        histograms.hist(angles[chosen], bins=40, density=True, alpha=0.6, label=name)
    histograms.set(title="Angles between embeddings", xlabel="degrees", ylabel="density")
    curves.legend()
    histograms.legend()
    figure.savefig(path, dpi=110)
