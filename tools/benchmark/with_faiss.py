"""The search in FAISS's exact index. Normalising and adding the centres is not timed."""

from __future__ import annotations

from typing import Any, Callable

import faiss
import numpy as np

from .jobs import TOP_K, Case

VERSION = f"FAISS {faiss.__version__}"

to_numpy = np.asarray


def make_step(_: str, case: Case) -> Callable[[], list[Any]]:
    """Returns a function that runs one search and returns the cosines and the classes."""
    data, weight = case.inputs()
    faiss.normalize_L2(weight)
    index = faiss.IndexFlatIP(case.shape[1])
    index.add(weight)
    return lambda: list(index.search(data / np.linalg.norm(data, axis=1, keepdims=True), TOP_K))
