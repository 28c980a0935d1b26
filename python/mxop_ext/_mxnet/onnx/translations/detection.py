"""The operators of object detectors."""

from __future__ import annotations

import numpy as np
from onnx import helper

from ..node import END, Node, translates
from ..registered import run_registered


@translates("_contrib_ROIAlign")
def _roi_align(node: Node) -> list[str]:
    """For "as many samples as fit", MXNet has -1 and ONNX 0."""
    outputs = run_registered(node, sample_ratio=max(node.options["sample_ratio"], 0))
    if node.draft.opset >= 16:  # Which changed the default.
        [align] = (step for step in node.made if step.op_type == "RoiAlign")
        places = helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
        align.attribute.append(places)
    return outputs


def _best_first(node: Node, rows: str, scores: str) -> tuple[str, str]:
    """Sorts each image's rows and their scores. Ties keep their order."""
    scores, order = node.add_many(2, "TopK", scores, node.sizes(scores, [1]), axis=1)
    order = node.add("Expand", node.along("Unsqueeze", order, [2]), node.add("Shape", rows))
    return node.add("GatherElements", rows, order, axis=1), scores


def _corners(node: Node, rows: str) -> str:
    """Returns the boxes. One that is inside out is empty in MXNet, and ONNX would turn it round."""
    start = node.options["coord_start"]
    low, high = (node.part(rows, 2, first, first + 2) for first in (start, start + 2))
    if node.options["in_format"] == "center":
        half = node.add("Mul", high, node.constant(0.5, np.float32))
        low, high = node.add("Sub", low, half), node.add("Add", low, half)
    return node.add("Concat", low, node.add("Max", low, high), axis=2)


@translates("_contrib_box_nms")
def _box_nms(node: Node) -> str:
    """Among the ``topk`` best boxes, each suppresses worse ones of its class."""
    data, options = node.inputs[0], node.options
    if options["in_format"] != options["out_format"]:
        node.refuse("out_format")
    if options["topk"] == 0:
        return data

    def real(value: float) -> str:  # ONNX's NonMaxSuppression has only float32.
        return node.constant(value, np.float32)

    def column(rows: str, option: str) -> str:
        return node.add("Gather", rows, node.constant(options[option]), axis=2)

    rows = node.reshape(data, -1, node.sizes(data, [-2, -1]))
    single = node.cast(rows, np.float32, of=node.dtype)
    scores = column(single, "score_index")
    valid = node.add("Greater", scores, real(options["valid_thresh"]))
    if options["id_index"] >= 0:
        background = node.add("Equal", column(single, "id_index"), real(options["background_id"]))
        valid = node.add("And", valid, node.add("Not", background))
    rows, scores = _best_first(node, rows, node.add("Where", valid, scores, real(-np.inf)))
    single = node.cast(rows, np.float32, of=node.dtype)

    # From here on a box's score is its place from the end, without ties, or 0 if it is out.
    places = node.add("Sub", node.sizes(rows, [1]), node.positions(rows, 1))
    valid = node.add("Greater", scores, real(-np.inf))
    merits = node.add("Where", valid, node.cast(places, np.float32), real(0))
    count = options["topk"] if options["topk"] > 0 else END
    best, by_class = (node.part(value, 1, 0, count) for value in (single, merits))
    by_class = node.along("Unsqueeze", by_class, [1])
    if options["id_index"] >= 0 and not options["force_suppress"]:
        ids = node.cast(column(best, "id_index"), np.int64)
        classes = node.along("Unsqueeze", node.add("Unique", ids), [1])
        member = node.add("Equal", node.along("Unsqueeze", ids, [1]), classes)
        by_class = node.add("Where", member, by_class, real(0))
    limits = (node.sizes(best, [1]), real(options["overlap_thresh"]), real(0.5))
    kept = node.add("NonMaxSuppression", _corners(node, best), by_class, *limits)
    kept = node.add("Gather", kept, node.constant([0, 2]), axis=1)  # The image and the box.
    nothing = node.add("Mul", merits, real(0))
    merits = node.add("ScatterND", nothing, kept, node.add("GatherND", merits, kept))

    rows, merits = _best_first(node, rows, merits)
    filled = node.along("Unsqueeze", node.add("Greater", merits, real(0)), [2])
    return node.reshape(node.add("Where", filled, rows, node.number(-1)), node.add("Shape", data))
