import collections
import dataclasses
import json
import types

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

import official_ext
from official_ext.backbones import ConvNorm, dinov2, inverted_residual, layers
from official_ext.serving import Graph, onnx_graph
from official_ext.serving.shipped_formats import Onnx, OnnxOptions
from official_ext.tasks.base import image_ops
from official_ext.tasks.boxes import letterbox, suppression
from official_ext.tasks.detection.model import doubled
from official_ext.tasks.oriented import suppression as oriented
from tests.serving import helpers
from tests.tasks.oriented.test_oriented_task import candidates

IMAGES = [helpers.blocks(70, 101, seed) for seed in range(8)]


def graph_of(serve, shape=(None, None, 3), dtype="uint8"):
    return Graph(serve, types.SimpleNamespace(variables=[]), shape, dtype, True, calibration=lambda count: IMAGES)


def ops_in(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.fixture(scope="module")
def network():
    """One of each form that is rewritten. Every weight is random, and two of the tokens' channels are very large."""
    stem, shortcut, blocks, mix = ConvNorm(16, 3), ConvNorm(16, 1, 2), ConvNorm(16, 1), ConvNorm(16)
    block, head = dinov2.Block(16, 2, "block"), tf_keras.layers.Dense(5)

    def serve(images):
        maps = stem(letterbox.images_in(images, (32, 32)))
        maps = tf.nn.max_pool2d(layers.pad(maps, 1), 3, 2, "VALID")
        maps += mix(doubled(shortcut(maps) + blocks(tf.nn.space_to_depth(maps, 2))))
        tokens = block(tf.reshape(maps, [-1, 16]), 256)
        return {"values": tf.reshape(head(tokens), [-1, 256, 5]), "small": image_ops.resize(images, (9, 11))}

    serve(IMAGES[0][None])
    rng = np.random.default_rng(0)
    for weight in (each for layer in (stem, shortcut, blocks, mix, block, head) for each in layer.weights):
        spread = np.prod(weight.shape[:-1]) ** -0.5
        weight.assign(
            rng.normal(0, spread, weight.shape) if weight.shape.rank > 1 else rng.uniform(0.5, 1, weight.shape)
        )
    large = np.float32([200] * 2 + [1] * 14)
    block.mlp_norm.gamma.assign(block.mlp_norm.gamma * large)
    block.expand.kernel.assign(block.expand.kernel / large[:, None])
    return graph_of(serve)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [13, 18])
def test_the_slow_forms_are_rewritten_and_give_the_same(network, opset, tmp_path):
    Onnx().write(network, path := tmp_path / "model.onnx", OnnxOptions(opset))
    onnx.checker.check_model(path)
    ops = ops_in(path)
    assert [ops[name] for name in ("Pad", "SpaceToDepth", "DepthToSpace", "Tile", "Gemm")] == [1, 0, 0, 4, 7]
    assert ops["LayerNormalization"] == (2 if opset >= 17 else 0)
    for run in (Onnx().load(path), helpers.in_openvino(path)):
        for batch in (np.stack(IMAGES[:2]), helpers.blocks(20, 13)[None]):
            found = run(batch)
            for name, expected in network.run(batch).items():
                np.testing.assert_allclose(found[name], expected, atol=2e-4 * np.abs(expected).max(), err_msg=name)


@pytest.mark.slow
def test_a_mobilenet_block_is_fused_and_gives_the_same(tmp_path):
    stage, gate = inverted_residual.Stage(4, "hard_swish", 5, 8, [(16, 4)]), ("relu", "relu6_sigmoid")
    stem, block = ConvNorm(8, 3), inverted_residual.Block(stage, 0, 2, gate, "block")
    graph = graph_of(lambda images: {"maps": block(stem(letterbox.images_in(images, (32, 32)) / 128))})
    graph.run(batch := np.stack(IMAGES[:2]))
    for weight in (each for each in block.weights if each.shape.rank == 1):
        weight.assign(np.random.default_rng(0).uniform(0.2, 1, weight.shape))
    Onnx().write(graph, path := tmp_path / "model.onnx", OnnxOptions())
    nodes, expected = onnx.load(path).graph.node, graph.run(batch)["maps"]
    assert ops_in(path)["HardSigmoid"] == 3
    assert [len(node.input) for node in nodes if onnx_graph.attribute(node, "group") == 16] == [3]
    for run in (Onnx().load(path), helpers.in_openvino(path)):
        np.testing.assert_allclose(run(batch)["maps"], expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_int8_keeps_small_channels_beside_large_ones_and_cannot_saturate(network, tmp_path):
    in_float = Onnx().write(network, path := tmp_path / "model.onnx", OnnxOptions(quantize="int8"))
    unseen = helpers.blocks(70, 101, seed=99)[None]
    expected = network.run(unseen)
    np.testing.assert_allclose(in_float(unseen)["values"], expected["values"], atol=1e-2)
    for run in (Onnx().load(path), helpers.in_openvino(path)):
        found = run(unseen)
        assert 1e-4 < np.std(found["values"] - expected["values"]) / np.std(expected["values"]) < 0.05
        np.testing.assert_allclose(found["small"], expected["small"], atol=1e-2)
    weights = [each for each in map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer) if each.ndim > 1]
    hidden = [each for each in weights if each.dtype == np.int8]
    assert len(hidden) == 10 and max(np.abs(each).max().item() for each in hidden) * 255 * 2 < 2**15
    assert (16, 5) in [each.shape for each in weights if each.dtype == np.float32]


@pytest.mark.slow
def test_int8_begins_after_the_first_depthwise_convolutions(tmp_path):
    depthwise = tf_keras.layers.DepthwiseConv2D(3, activation="relu")
    network = tf_keras.Sequential([ConvNorm(8), depthwise, ConvNorm(12), ConvNorm(4, 1)])
    network.build([None, 32, 32, 3])
    graph = graph_of(lambda images: {"maps": network(letterbox.images_in(images, (32, 32)))})
    Onnx().write(graph, path := tmp_path / "model.onnx", OnnxOptions(quantize="int8"))
    weights = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert [each.shape for each in weights if each.dtype == np.int8 and each.ndim > 1] == [(12, 8, 3, 3)]


@pytest.mark.slow
def test_int8_is_checked_and_timed_beside_float(tiny_run, tmp_path):
    run = tiny_run("fcn_land_cover")
    check = official_ext.export(run, export_dir=tmp_path, format="onnx", quantize="int8").check
    assert check.max_difference["logits"] > 1e-4 and check.equal_share["mask"] > 0.9
    assert min(check.latency_ms["float"], check.latency_ms["quantized"]) > 0 and "latency" in check.describe()[-1]
    model = official_ext.load_model(tmp_path)
    held = {each.key: json.loads(each.value) for each in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert model.metadata["quantize"] == "int8" and held["classes"] == model.classes


@pytest.mark.slow
def test_the_file_holds_the_classes_and_the_threshold(exported):
    folder = exported("yolo_custom", "onnx")
    held = {each.key: json.loads(each.value) for each in onnx.load(folder / "model.onnx").metadata_props}
    metadata = json.loads((folder / "metadata.json").read_text())
    assert held["classes"] == metadata["classes"] and held.get("best_threshold") == metadata["best_threshold"]


def suppressor(sort, config):
    def serve(inputs):
        boxes, scores, codes = inputs[..., :4], inputs[..., 4:6], inputs[..., 6:]
        if sort == "upright":
            return suppression.suppress(boxes, scores, config)
        return oriented.suppress(boxes, scores, codes, config, "own")[0]

    return graph_of(serve, (36, 13), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("sort", ["upright", "oriented"])
def test_suppression_in_blocks_gives_the_same_in_every_runtime(sort, tmp_path, monkeypatch):
    config = suppression.SuppressionConfig(max_detections=31, iou_threshold=0.9, across_classes=True)
    rows = np.hstack(candidates(np.random.default_rng(0))[:3]).astype(np.float32)
    rows[::2, 4:6] = rows[::2, 5:3:-1]  # Half of each object's boxes get the other class.
    batch = np.stack([rows, np.zeros_like(rows), rows[::-1]])
    expected = suppressor(sort, config).run(batch)
    apart = suppressor(sort, dataclasses.replace(config, across_classes=False)).run(batch)
    assert expected["num_detections"][0] > 8 and expected["detection_scores"].sum() < apart["detection_scores"].sum()
    monkeypatch.setattr(suppression, "_MOST_PAIRS_AT_ONCE", 250)
    Onnx().write(graph := suppressor(sort, config), path := tmp_path / "model.onnx", OnnxOptions())
    for run in (graph.run, Onnx().load(path), helpers.in_openvino(path)):
        for name, value in run(batch).items():
            np.testing.assert_allclose(value, expected[name], atol=1e-3, err_msg=name)
