"""The fused recurrent layers."""

from __future__ import annotations

import itertools

from ..node import Node, translates

# ONNX's operator, and which of MXNet's gates it wants first, second and so on.
_CELLS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


def _parameters(node: Node, directions: int) -> list[list[str]]:
    """Returns ONNX's W, R and B for each layer.

    MXNet has one vector: both matrices of each layer and direction, then both biases of each.
    """
    size, gates = node.options["state_size"], _CELLS[node.options["mode"]][1]
    widths = [node.shapes[0][2], *[directions * size] * (node.options["num_layers"] - 1)]
    vector, offset = node.inputs[1], 0

    def next_gates(width: int) -> list[str]:
        nonlocal offset
        start, step = offset, size * width
        offset += len(gates) * step
        return [node.part(vector, 0, start + g * step, start + (g + 1) * step) for g in gates]

    def joined(parts: list[list[str]], *shape: int) -> str:
        flat = node.add("Concat", *itertools.chain(*parts), axis=0)
        return node.reshape(flat, directions, *shape)

    layers = []
    for width in widths:
        matrices = [next_gates(columns) for columns in (width, size) * directions]
        layers.append([joined(matrices[::2], -1, width), joined(matrices[1::2], -1, size)])
    for layer in layers:
        layer.append(joined([next_gates(1) for _ in range(2 * directions)], -1))
    return layers


@translates("RNN")
def _rnn(node: Node) -> list[str]:
    node.refuse("projection_size", "use_sequence_length")
    node.refuse("lstm_state_clip_min", "lstm_state_clip_max")
    data, options = node.inputs[0], node.options
    operator, directions = _CELLS[options["mode"]][0], 1 + options["bidirectional"]
    attributes = {
        "hidden_size": options["state_size"],
        "direction": "bidirectional" if options["bidirectional"] else "forward",
    }
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    if operator == "RNN":
        attributes["activations"] = [options["mode"].removeprefix("rnn_").title()] * directions
    batch = node.vector(1, node.sizes(data, [1]), 1)  # A state of zeros may have one row for all.
    first_states = [node.add("Expand", state, batch) for state in node.inputs[2:]]
    last_states = []
    for layer, parameters in enumerate(_parameters(node, directions)):
        own = [node.part(s, 0, layer * directions, (layer + 1) * directions) for s in first_states]
        inputs = (data, *parameters, "", *own)
        data, *states = node.add_many(1 + len(own), operator, *inputs, **attributes)
        data = node.reshape(node.transpose(data, [0, 2, 1, 3]), 0, 0, -1)
        last_states.append(states)
    if not options["state_outputs"]:
        return [data]
    return [data, *(node.add("Concat", *states, axis=0) for states in zip(*last_states))]
