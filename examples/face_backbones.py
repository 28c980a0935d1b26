"""The networks that turn images, with levels from 0 to 255, into embeddings."""

from __future__ import annotations

import glob
import json
import re
import zlib
from pathlib import Path

import mxnet as mx
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision


class BackboneError(Exception):
    """``--backbone`` names no model that can serve."""


def make_backbone(name: str | None, devices: list[mx.Context]) -> mx.gluon.HybridBlock:
    """Returns an exported model, one from Gluon's model zoo, or without a name a small CNN."""
    if name is not None and (files := _exported_files(name)):
        return _imported(*files, devices)
    net = nn.HybridSequential(prefix="backbone_")
    with net.name_scope():
        net.add(nn.HybridLambda(lambda _, pixels: pixels / 127.5 - 1))
        if name is None:
            for channels in (16, 32, 64):
                net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
                net.add(nn.Activation("relu"), nn.MaxPool2D())
            net.add(nn.Dropout(0.2))
        else:
            net.add(*_zoo_layers(name))
        net.add(nn.Dense(128 if name is None else 512, use_bias=False), nn.BatchNorm())
    net.initialize(mx.init.Xavier(), devices)
    return net


def takes_colour(name: str | None, grey: tuple[int, int, int]) -> bool:
    """All do but the small CNN, and an exported model that takes `grey` and not three channels."""
    if name is None or not (files := _exported_files(name)):
        return name is not None
    net = _imported(*files, [mx.cpu()])
    known = {key: parameter.data().shape for key, parameter in net.collect_params().items()}
    graph = net(mx.sym.var("images"))

    def takes(*shape: int) -> bool:
        try:  # infer_shape would print every parameter when it fails.
            graph.infer_shape_partial(images=(1, *shape), **known)
        except mx.MXNetError:
            return False
        return True

    return takes(3, *grey[1:]) or not takes(*grey)


def _zoo_layers(name: str) -> list[mx.gluon.HybridBlock]:
    """All but the classifier. A pooling that is fixed to ImageNet's size becomes global."""
    try:
        layers = vision.get_model(name).features
    except ValueError as error:
        names = ", ".join(str(error).split("\n\t")[1:])
        raise BackboneError(
            f"--backbone {name} is neither an exported model, such as model-symbol.json, nor one "
            f"of {names}"
        ) from None
    return [nn.GlobalAvgPool2D() if isinstance(one, nn.AvgPool2D) else one for one in layers]


def _exported_files(name: str) -> tuple[Path, Path] | None:
    """Takes either file, the prefix of both, or InsightFace's "prefix,epoch"."""
    parts = re.fullmatch(r"(.*?)(?:-symbol\.json|-(\d+)\.params|,(\d+))?", name)
    assert parts
    prefix, epoch = parts[1], parts[2] or parts[3]
    if not (symbol := Path(f"{prefix}-symbol.json")).is_file():
        return None
    ending = f"-{int(epoch):04}.params" if epoch else "-[0-9][0-9][0-9][0-9].params"
    if not (found := glob.glob(glob.escape(prefix) + ending)):
        raise BackboneError(f"{symbol} has no {prefix}-{int(epoch or 0):04}.params beside it")
    return symbol, Path(max(found))


def _imported(symbol: Path, params: Path, devices: list[mx.Context]) -> mx.gluon.HybridBlock:
    try:
        graph, saved = mx.sym.load(str(symbol)), mx.nd.load(str(params))
        names = {name.partition(":")[2] or name for name in saved}
        inputs = [name for name in graph.list_inputs() if name not in names]
        if len(inputs) != 1 or len(graph) != 1:
            raise BackboneError(
                f"{symbol} must take images alone and end at the embeddings, but it takes "
                f"{inputs} and gives {graph.list_outputs()}"
            )
        net = mx.gluon.SymbolBlock(graph.flatten(), mx.sym.var(inputs[0], dtype="float32"))
        net.collect_params().load(str(params), devices, ignore_extra=True, cast_dtype=True)
    except mx.MXNetError as error:
        raise BackboneError(f"{symbol} or {params} cannot be read: {cause_of(error)}") from None
    return net


def fingerprint(net: mx.gluon.HybridBlock) -> str:
    """Tells networks apart by their operators, whatever their files and nodes are named."""
    nodes = json.loads(net(mx.sym.var("data")).tojson())["nodes"]
    operators = [(n["op"], n.get("attrs")) for n in nodes if n["op"] not in ("null", "Flatten")]
    return f"of checksum {zlib.crc32(json.dumps(operators, sort_keys=True).encode()):08x}"


def keep_dropout_off_cudnn(net: mx.gluon.HybridBlock) -> None:
    """``mx.random.seed`` does not reach cuDNN's draws, so a resumed run could not repeat them.

    Gluon's layer has no such option. It is set in the graph, which ``hybridize`` would drop.
    """
    graph = net._get_graph(mx.nd.zeros(1))[1]
    nodes = json.loads(graph.tojson())["nodes"]
    names = {node["name"] for node in nodes if node["op"] == "Dropout"}
    for output in graph.get_internals():
        if output.name in names:
            output._set_attr(cudnn_off="True")


def cause_of(error: Exception) -> str:
    """Returns MXNet's message without its stack of C++ calls."""
    return str(error).rpartition("MXNetError: ")[2].strip()
