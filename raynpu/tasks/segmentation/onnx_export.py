"""Exports a segmentation model as an ONNX graph from stored pixel values to logits, preprocessing included."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import ArrayLike
from onnx import TensorProto, helper
from onnxscript import ir, optimizer
from torch import nn

from raynpu.data.images.files.nodata import LARGEST_VALUE, unmarked_fill
from raynpu.data.images.files.readers import ImageReader
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError
from raynpu.models.segmenter.inference import views_of
from raynpu.models.segmenter.onnx_network import export_network, size_multiple
from raynpu.tasks.base import overrides
from raynpu.tasks.segmentation.onnx_graph import Graph
from raynpu.tasks.segmentation.task import SegmentationTask

_TRIAL_SIZES = [(97, 131), (203, 70)]
_TOLERANCE = 1e-3


def write_onnx(task: SegmentationTask, model: nn.Module, path: Path, fixed_size: tuple[int, int] | None = None) -> None:
    """Writes the graph to `path`, and checks it against the model with onnxruntime.

    With `fixed_size`, the graph takes one image of that height and width, and computes no sizes.
    """
    config = task.config
    data = task.config.data
    if config.eval.window:
        raise InputError("An ONNX graph takes an image whole, and so differs from eval.window. Set eval.window=null.")
    if own := [method for method in ("normalize", "predict") if overrides(task, method)]:
        raise InputError(f"task={config.task} has its own `{own[0]}`, which the ONNX graph would not follow.")
    network = export_network(model, data.band_count)
    graph = Graph(network)
    views = views_of(config.eval)
    # Take the size from the normalized images: the input's number of bands may be unknown.
    normalized = _normalized(graph, data)
    size = graph.height_and_width(normalized)
    seen = _at_training_scale(graph, normalized, data)
    each = [_view_logits(graph, seen, size, *view, size_multiple(model)) for view in views]
    # Average the views' probabilities, and take the logarithm to get logits again.
    if len(each) > 1:
        mean = graph.add("Mean", *(graph.add("Softmax", logits, axis=1) for logits in each))
        each = [graph.add("Log", graph.add("Max", mean, np.float32(1e-30)))]
    graph.nodes.append(helper.make_node("Identity", each, ["logits"]))
    bands = "bands" if isinstance(data.bands, tuple) else data.band_count
    batch, sides = (1, fixed_size) if fixed_size else ("batch", ("height", "width"))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, channels, *sides])]
        for name, channels in (("images", bands), ("logits", len(task.classes)))
    ]
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "raynpu", ends[0], ends[1], graph.constants),
        opset_imports=network.opset_import,
        functions=network.functions,
        ir_version=network.ir_version,
        producer_name="raynpu",
    )
    if fixed_size:
        whole = _with_sizes_folded(whole)
    helper.set_model_props(whole, {"format_version": "1", "classes": json.dumps(task.classes)})
    onnx.save(whole, path)
    _verify(task, model, path, [fixed_size] if fixed_size else _TRIAL_SIZES)


def _with_sizes_folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folds the graph's constants. The optimizer's other rewrites could bring back what `atc` misreads."""
    graph = ir.from_proto(model)
    optimizer.fold_constants(graph, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(graph)
    return ir.to_proto(graph)


def _normalized(graph: Graph, data: DataConfig) -> str:
    """Adds the nodes that select the bands, normalize them and fill the pixels that have no data."""

    def per_band(values: ArrayLike) -> np.ndarray:
        return np.array(values, np.float32).reshape(-1, 1, 1)

    stored = "images"
    low, high = data.levels
    if isinstance(data.bands, tuple):
        stored = graph.add("Gather", stored, data.read_bands, axis=1)
    # Every comparison with NaN is false, so NaN counts as no data.
    has_data = graph.add("Less", graph.add("Abs", stored), np.float32(LARGEST_VALUE))
    if data.is_rgb:
        # An RGB pixel without data is black, as it is under a file's mask.
        stored = graph.add("Where", has_data, stored, np.float32(0))
    shares = graph.add("Div", graph.add("Sub", stored, np.float32(low)), np.float32(high - low))
    normal = graph.add("Div", graph.add("Sub", shares, per_band(data.mean)), per_band(data.std))
    if data.is_rgb:
        return normal
    if data.nodata is not None and abs(data.nodata) < LARGEST_VALUE:
        has_data = graph.add("And", has_data, graph.add("Not", graph.add("Equal", stored, np.float32(data.nodata))))
    if fill := unmarked_fill(data):
        differs = graph.add("Not", graph.add("Equal", stored, np.float32(fill.value)))
        if fill.needs_all_bands:
            any_differs = graph.add("ReduceMax", graph.add("Cast", differs, to=TensorProto.FLOAT), [1])
            differs = graph.add("Greater", any_differs, np.float32(0))
        has_data = graph.add("And", has_data, differs)
    return graph.add("Where", has_data, normal, np.float32(0))


def _at_training_scale(graph: Graph, images: str, data: DataConfig) -> str:
    """Adds the nodes that resize images to the size that `DataConfig.seen_size` gives."""
    size: str | tuple[int, int] | None = data.resize
    if data.augment.base_size and data.base_size_in_eval:
        shorter = graph.add("ReduceMin", graph.height_and_width(images))
        scaled = graph.add("Mul", graph.height_and_width(images), data.augment.base_size)
        size = graph.add("Div", graph.add("Add", scaled, graph.add("Div", shorter, 2)), shorter)
    return images if size is None else graph.antialiased(images, size)


def _view_logits(graph: Graph, images: str, size: str, scale: float, is_mirrored: bool, multiple: int) -> str:
    """Adds a pass of the network over one scaled or mirrored view, with its logits resized back to `size`."""
    view = graph.mirrored(images) if is_mirrored else images
    if scale != 1:
        scaled = graph.add(
            "Round", graph.add("Mul", graph.add("Cast", graph.height_and_width(view), to=TensorProto.DOUBLE), scale)
        )
        view = graph.resized(view, graph.add("Max", graph.add("Cast", scaled, to=TensorProto.INT64), 1))
    own_size = graph.height_and_width(view)
    padding = graph.padding_to_multiple(own_size, multiple)
    logits = graph.network(graph.add("Pad", view, graph.add("Concat", [0] * 6, padding, axis=0)))
    logits = graph.add("Slice", logits, [0, 0], own_size, [2, 3])
    return graph.resized(graph.mirrored(logits) if is_mirrored else logits, size)


def _verify(task: SegmentationTask, model: nn.Module, path: Path, sizes: list[tuple[int, int]]) -> None:
    """Raises InputError unless the graph gives the model's probabilities on random images of these sizes.

    torch's exporter fixes any size that the model's code has branched on, and does not always say so.
    """
    data = task.config.data
    generator = np.random.default_rng(0)
    low, high = data.levels
    chosen = data.bands if isinstance(data.bands, tuple) else range(1, data.band_count + 1)
    for size in sizes:
        stored = np.zeros((*size, max(chosen)), np.float32)
        shares = generator.normal(data.mean, data.std, (*size, data.band_count))
        stored[..., [band - 1 for band in chosen]] = low + (high - low) * shares
        stored = stored.clip(0, 255).astype(np.uint8) if data.is_rgb else stored
        with torch.no_grad():
            pixels = ImageReader(data).from_stored(stored).pixels
            expected = task.class_probabilities(model, torch.from_numpy(np.array(pixels)))
        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            (logits,) = session.run(None, {"images": stored.transpose(2, 0, 1)[None].astype(np.float32)})
            difference = float((torch.from_numpy(logits[0]).softmax(0) - expected).abs().mean(0).quantile(0.999))
        except Exception as error:  # onnxruntime's errors have no common class.
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"The ONNX graph fails at {size[1]}x{size[0]}, so none is written: {reason}") from None
        if not difference <= _TOLERANCE:
            raise InputError(
                f"At {size[1]}x{size[0]} the ONNX graph's probabilities differ from the model's by {difference:.2g}, "
                "so none is written."
            )
