"""Convolutions, activations and resizing."""

from __future__ import annotations

import math

import numpy as np

from ..node import Node, translates
from ..registered import run_registered


@translates("Convolution", "Deconvolution")
def _convolution(node: Node) -> str:
    options = node.options
    if options["layout"] not in (None, "NCW", "NCHW", "NCDHW"):
        node.refuse("layout")
    if any(options.get("target_shape", ())):
        node.refuse("target_shape")
    attributes = {
        "kernel_shape": options["kernel"],
        "strides": options["stride"],
        "dilations": options["dilate"],
        "pads": options["pad"] * 2,
        "output_padding": options.get("adj"),
        "group": options["num_group"],
    }
    operator = "Conv" if node.operator == "Convolution" else "ConvTranspose"
    return node.add(operator, *node.inputs, **{key: v for key, v in attributes.items() if v})


@translates("LeakyReLU")
def _leaky_relu(node: Node) -> str | list[str]:
    value, kind = node.inputs[0], node.options["act_type"]
    slopes = node.number(node.options["slope"])
    if kind == "prelu":
        # ONNX would lay the slopes along the last axis, and MXNet has one for each channel.
        rank, slopes_rank = node.ranks
        slopes = node.along("Unsqueeze", node.inputs[1], range(slopes_rank, rank - 1))
    if kind in ("leaky", "prelu") and node.dtype == np.float64:
        positive = node.add("Greater", value, node.number(0))  # onnxruntime has neither for these.
        return node.add("Where", positive, value, node.add("Mul", value, slopes))
    if kind == "prelu":
        return node.add("PRelu", value, slopes)
    if kind == "gelu":
        erf = node.add("Erf", node.add("Div", value, node.number(math.sqrt(2))))
        twice = node.add("Mul", value, node.add("Add", erf, node.number(1)))
        return node.add("Mul", twice, node.number(0.5))
    if kind == "rrelu":
        node.refuse("act_type")
    return run_registered(node)


@translates("_contrib_BilinearResize2D")
def _bilinear_resize(node: Node) -> str:
    data, options = node.inputs[0], node.options
    if options["mode"] == "like":
        size = node.sizes(node.inputs[1], [2, 3])
    elif options["mode"] != "size":
        if node.draft.dynamic:
            raise NotImplementedError(f"mode={options['mode']} needs dynamic=False")
        size = node.constant(node.outputs[0].shape[2:])
    elif options["scale_height"] is None:
        size = node.constant([options["height"], options["width"]])
    else:
        scales = node.constant([options["scale_height"], options["scale_width"]], np.float32)
        size = node.add("Mul", node.cast(node.sizes(data, [2, 3]), np.float32), scales)
        size = node.cast(size, np.int64)
    unused, sizes = node.constant([], np.float32), node.vector(node.sizes(data, [0, 1]), size)
    places = "align_corners" if options["align_corners"] else "pytorch_half_pixel"
    how = {"mode": "linear", "coordinate_transformation_mode": places}
    resized = node.add("Resize", data, unused, unused, sizes, **how)
    return node.cast(resized, node.dtype, of=node.dtypes[0])
