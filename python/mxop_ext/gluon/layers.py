"""Layers built on the linear-algebra operators."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._checks import require_size
from .._mxnet.operators import Array, is_numpy
from ..ops.linalg import matmul, qr

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softrelu", "softsign")


class OrthogonalDense(mx.gluon.HybridBlock):
    """A dense layer whose weight is orthonormal after every update, with any optimiser.

    The parameter ``weight`` is free. The layer uses the Q of its ``qr(positive=True)``, which has
    orthonormal rows if ``units <= in_units`` and orthonormal columns otherwise.

    Args:
        units: The width of the output.
        in_units: The width of the input. It is required because it decides, before any shape is
            known to the graph, whether rows or columns are made orthonormal.
        activation: "relu", "sigmoid", "tanh", "softrelu" or "softsign".
        use_bias: Whether to add a bias.
        flatten: Whether all axes but the first make up the input, as in ``nn.Dense``. Otherwise the
            layer acts on the last axis.
        dtype: The type of the parameters.
        weight_initializer: It must give a matrix of full rank, as any random one does.
        bias_initializer: As in ``nn.Dense``.
        check: Whether the backward pass waits, to raise an error if the parameter has lost its full
            rank. Otherwise its gradient is then NaN. A square one is tested with ``rcond=0``, since
            it may come near to singular by chance.
        **kwargs: ``prefix`` and ``params``, as for any block.

    Example:
        >>> layer = mxop_ext.gluon.OrthogonalDense(2, in_units=5)
        >>> layer.initialize()
        >>> w = layer.orthonormal_weight().asnumpy()
        >>> print(abs(w @ w.T).round(3))
        [[1. 0.]
         [0. 1.]]
    """

    def __init__(
        self,
        units: int,
        *,
        in_units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: str = "float32",
        weight_initializer: str | mx.init.Initializer | None = None,
        bias_initializer: str | mx.init.Initializer = "zeros",
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_size("OrthogonalDense", "units", units)
        require_size("OrthogonalDense", "in_units", in_units)
        if activation is not None and activation not in _ACTIVATIONS:
            raise ValueError(
                f"OrthogonalDense: activation must be None or one of {', '.join(_ACTIVATIONS)}, "
                f"got {activation!r}"
            )
        self._units, self._in_units = units, in_units
        self._activation, self._flatten, self._check = activation, flatten, check
        with self.name_scope():
            self.weight = self.params.get(
                "weight", shape=(units, in_units), dtype=dtype, init=weight_initializer
            )
            if use_bias:
                self.bias = self.params.get(
                    "bias", shape=(units,), dtype=dtype, init=bias_initializer
                )

    def _orthonormalise(self, weight: Array) -> Array:
        # A square weight comes near to singular by chance, which must not end a training.
        rcond = 0 if self._units == self._in_units else None
        tall = self._units > self._in_units
        q, _ = qr(
            weight if tall else weight.transpose(), positive=True, rcond=rcond, check=self._check
        )
        return q if tall else q.transpose()

    def orthonormal_weight(self, ctx: mx.Context | None = None) -> mx.nd.NDArray:
        """Returns the weight that the layer applies, of shape (units, in_units)."""
        return self._orthonormalise(self.weight.data(ctx))

    def to_dense(self) -> mx.gluon.nn.Dense:
        """Returns a plain layer that computes the same, with a copy of the present values.

        It needs no QR, so it is faster, loads without the plugin and exports to ONNX. In a
        ``HybridSequential``, ``register_child(dense, "1")`` replaces the layer at that place. For
        an attribute, ``del net.fc`` first, since Gluon refuses a block of another type.

        Example:
            >>> layer = mxop_ext.gluon.OrthogonalDense(2, in_units=5)
            >>> layer.initialize()
            >>> layer.to_dense()
            Dense(5 -> 2, linear)
        """
        dense = mx.gluon.nn.Dense(
            self._units,
            activation=self._activation,
            use_bias=hasattr(self, "bias"),
            flatten=self._flatten,
            dtype=self.weight.dtype,
            in_units=self._in_units,
        )
        contexts = self.weight.list_ctx()
        dense.initialize(mx.init.Zero(), contexts)
        with mx.autograd.pause():
            dense.weight.set_data(self.orthonormal_weight(contexts[0]))
            if dense.bias is not None:
                dense.bias.set_data(self.bias.data(contexts[0]))
        return dense

    def hybrid_forward(self, F: Any, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """Returns ``activation(x @ orthonormal_weight().T + bias)``."""
        rows = x.as_nd_ndarray()
        if self._flatten and not (isinstance(rows, mx.nd.NDArray) and rows.ndim == 2):
            rows = F.flatten(rows)
        y = matmul(rows, self._orthonormalise(weight.as_nd_ndarray()), transb=True)
        if bias is not None:  # As a product, it takes the wider of its own type and y's.
            ones = F.ones_like(F.slice_axis(F.BlockGrad(y), axis=-1, begin=0, end=1))
            y = F.elemwise_add(y, matmul(ones, F.expand_dims(bias.as_nd_ndarray(), axis=0)))
        if self._activation in ("relu", "sigmoid", "tanh"):
            y = getattr(F, self._activation)(y)
        elif self._activation is not None:
            y = F.Activation(y, act_type=self._activation)
        return y.as_np_ndarray() if is_numpy(x) else y

    def __repr__(self) -> str:
        return f"OrthogonalDense({self._in_units} -> {self._units}, {self._activation or 'linear'})"
