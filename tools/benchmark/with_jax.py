"""The jobs in JAX, jitted."""

from __future__ import annotations

from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np

from . import jobs
from .jobs import MARGIN, SCALE, TOP_K, Case, NumpyArray

VERSION = f"JAX {jax.__version__}"


def _arcface(x: Any, w: Any, y: Any, operands: Any = jnp.float32) -> Any:
    u, v = (rows / jnp.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, w))
    factors = (SCALE * u).astype(operands), v.astype(operands).T
    logits = jnp.matmul(*factors, preferred_element_type=jnp.float32)
    rows = jnp.arange(len(y))
    with_margin = SCALE * jnp.cos(jnp.arccos(logits[rows, y] / SCALE) + MARGIN)
    return jax.nn.logsumexp(logits.at[rows, y].set(with_margin), axis=1) - with_margin


def _topk(x: Any, w: Any) -> Any:
    u = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    return jax.lax.top_k(u @ w.T / jnp.linalg.norm(w, axis=1), TOP_K)


def _matmul(a: Any, b: Any, flags: tuple[str, ...]) -> Any:
    return (a.mT if "transa" in flags else a) @ (b.mT if "transb" in flags else b)


def _lstsq_by_qr(a: Any, b: Any) -> Any:
    tall = a.shape[-2] >= a.shape[-1]
    q, r = jnp.linalg.qr(a if tall else a.mT)
    if tall:
        return jax.scipy.linalg.solve_triangular(r, q.mT @ b)
    return q @ jax.scipy.linalg.solve_triangular(r, b, trans="T")


_JOBS: dict[str, Callable[..., Any]] = {
    "arcface": _arcface,
    "qr": jnp.linalg.qr,
    "inv": jnp.linalg.inv,
    "solve": jnp.linalg.solve,
    "lstsq": _lstsq_by_qr,
    "matmul": _matmul,
    "norm": lambda x: (x * x).sum(axis=1),
}


def to_numpy(array: Any) -> NumpyArray:
    """Returns one of a step's results as a NumPy array."""
    return np.asarray(array)


def _make_training_step(data: Any, weight: Any, label: Any) -> Callable[[], list[Any]]:
    """One function, which updates in place and need not store the centres' gradient."""

    def train(state: tuple[Any, Any], x: Any, y: Any) -> tuple[tuple[Any, Any], list[Any]]:
        w, velocity = state
        loss, pull_back = jax.vjp(lambda rows, centres: _arcface(rows, centres, y), x, w)
        x_grad, w_grad = pull_back(jnp.ones_like(loss))
        descent = jobs.LEARNING_RATES["train"] * (w_grad / len(x) + jobs.WEIGHT_DECAY * w)
        velocity = jobs.MOMENTUM * velocity - descent
        return (w + velocity, velocity), [loss, x_grad]

    compiled, state = jax.jit(train, donate_argnums=0), (weight, jnp.zeros_like(weight))

    def step() -> list[Any]:
        nonlocal state
        state, results = jax.block_until_ready(compiled(state, data, label))
        return results

    return step


def make_step(_: str, case: Case) -> Callable[[], list[Any]]:
    """Returns a function that runs one step and returns the outputs and the gradients."""
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    inputs, constants, output_grads = (
        [jnp.array(array) for array in arrays]
        for arrays in (case.inputs(), case.constants(), case.output_grads())
    )

    if case.job == "train":
        return _make_training_step(*inputs, *constants)
    if case.job == "topk":
        search = jax.jit(_topk)
        return lambda: jax.block_until_ready(list(search(*inputs)))

    options: dict[str, Any] = {"flags": case.flags} if case.job == "matmul" else {}
    if case.variant == "bfloat16":
        options["operands"] = jnp.bfloat16

    def forward(inputs: list[Any], constants: list[Any]) -> Any:
        return jax.vjp(
            lambda *x: jax.tree.leaves(_JOBS[case.job](*x, *constants, **options)), *inputs
        )

    def backward(recorded: Any, output_grads: list[Any]) -> list[Any]:
        outputs, pull_back = recorded
        return [*outputs, *pull_back(output_grads)]

    if case.job in ("inv", "solve", "lstsq"):
        # In one function, the solves of the two passes can run at once. JAX 0.10 then deadlocks,
        # with every thread of its pool waiting for the pool.
        first, second = jax.jit(forward), jax.jit(lambda pull_back, grads: pull_back(grads))

        def step() -> list[Any]:
            outputs, pull_back = jax.block_until_ready(first(inputs, constants))
            return [*outputs, *jax.block_until_ready(second(pull_back, output_grads))]

        return step
    both = jax.jit(lambda x, c, grads: backward(forward(x, c), grads))
    return lambda: jax.block_until_ready(both(inputs, constants, output_grads))
