"""The safetensors loader, against PyTorch's arithmetic in NumPy, and the hub's errors, against a mock."""

import functools
import http.server
import threading
from typing import ClassVar

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

from official_ext import UserError, backbones
from official_ext.backbones import Weights, pretrained
from tests.backbones.helpers import images, task_and_model

RNG = np.random.default_rng(0)


def save(path, tensors):
    safetensors.numpy.save_file({key: np.asarray(value, np.float32) for key, value in tensors.items()}, path)
    return str(path)


def torch_conv(maps, weight):
    """With no padding. `weight` is [out, in, height, width]."""
    windows = np.lib.stride_tricks.sliding_window_view(maps, weight.shape[2:], axis=(1, 2))
    return np.einsum("nhwcyx,ocyx->nhwo", windows, weight)


def layer_norm(maps, weight):
    return (maps - maps.mean(-1, keepdims=True)) / np.sqrt(maps.var(-1, keepdims=True) + 1e-3) * weight


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (lambda: tf_keras.layers.Conv2D(3, (2, 3)), (3, 3, 2, 3), torch_conv),
        (lambda: tf_keras.layers.Dense(3), (3, 3), lambda maps, weight: maps @ weight.T),
        (
            lambda: tf_keras.layers.DepthwiseConv2D((2, 3)),
            (3, 1, 2, 3),
            lambda maps, weight: torch_conv(maps, weight * np.eye(3)[..., None, None]),
        ),
        (
            lambda: tf_keras.layers.Conv2DTranspose(3, 2, 2),
            (3, 3, 2, 2),
            lambda maps, weight: np.einsum("nhwc,coyx->nhywxo", maps, weight).reshape(1, 8, 10, 3),
        ),
        (lambda: tf_keras.layers.LayerNormalization(), (3,), layer_norm),
    ],
    ids=["conv", "dense", "depthwise", "transposed", "layer_norm"],
)
def test_a_layer_computes_what_pytorchs_would(tmp_path, layer, shape, expected):
    layer, maps, token = layer(), images(1, 4, 5), tf.Variable(tf.zeros([1, 2]))
    tensors = {"a.weight": RNG.normal(size=shape), "a.bias": RNG.normal(size=3), "token": [[1, 2]], "fc.bias": [0]}
    layer(maps)
    backbones.load_weights(Weights(save(tmp_path / "w.safetensors", tensors)), {"a": layer, "token": token})
    np.testing.assert_allclose(layer(maps), expected(maps, tensors["a.weight"]) + tensors["a.bias"], atol=1e-4)
    assert token.numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.0": [1]}, "they have no a.1"),
        ({"a.0": [1], "a.1": [1, 1]}, r"a.1 gives the shape \[2\], not \[1\]"),
        ({"a.0": [1], "a.1": [1], "a.2": [1]}, "no place for a.2"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tmp_path, tensors, message):
    names = {"a.0": tf.Variable([0.0]), "a.1": tf.Variable([0.0])}
    with pytest.raises(UserError, match=message):
        backbones.load_weights(Weights(save(tmp_path / "w.safetensors", tensors)), names)
    assert names["a.0"].numpy() == 0


def test_vgg16_loads_timms_layout(tmp_path):
    batch = maps = images(1, 32, 32)
    tensors, place = {"head.fc.bias": [0]}, 0
    for filters in (1, 1, 0, 2, 2, 0, 4, 4, 4, 0, 8, 8, 8, 0, 8, 8, 8, 0):  # 0 is a pooling
        if not filters:
            side = maps.shape[1] // 2
            maps, place = maps.reshape(1, side, 2, side, 2, -1).max(axis=(2, 4)), place + 1
            continue
        weight = RNG.normal(0, 0.3, (filters, maps.shape[-1], 3, 3))
        bias, gamma, beta, mean, variance = RNG.uniform(0.5, 1.5, (5, filters))
        norm = {"weight": gamma, "bias": beta, "running_mean": mean, "running_var": variance, "num_batches_tracked": 9}
        tensors |= {f"features.{place}.weight": weight, f"features.{place}.bias": bias}
        tensors |= {f"features.{place + 1}.{key}": value for key, value in norm.items()}
        maps = torch_conv(np.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)]), weight) + bias
        maps, place = np.maximum((maps - mean) / np.sqrt(variance + 1e-5) * gamma + beta, 0), place + 3
    file = save(tmp_path / "vgg.safetensors", tensors)
    task, model = task_and_model("vgg16_custom", width=1 / 64, backbone__pretrained=file)
    task.initialize(model)
    assert maps.any()
    np.testing.assert_allclose(model.backbone(batch)["5"], maps, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "message"), [("missing.safetensors", "cannot be read"), ("imagenet", "need task.model.width=1")]
)
def test_vgg16_does_not_ignore_its_pretrained_key(name, message):
    with pytest.raises(UserError, match=message):
        task, model = task_and_model("vgg16_custom", backbone__pretrained=name)
        task.initialize(model)


class Hub(http.server.BaseHTTPRequestHandler):
    answers: ClassVar = {
        "typo": (401, "RepoNotFound"),
        "gated": (401, "GatedRepo"),
        "empty": (404, "EntryNotFound"),
        "closed": (403, "Other"),
    }

    def do_HEAD(self):
        status, code = self.answers[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=address, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # Before any request: none may leave this machine.
        assert huggingface_hub.hf_hub_url("me/typo", "file", endpoint=address).startswith(address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("me/typo", "no such repository"),
        ("me/gated", "gated: accept its terms"),
        ("me/empty", "has no model.safetensors"),
        ("me/closed", "403 Forbidden"),
        ("me/a--1", "no valid name"),
    ],
)
def test_the_hubs_errors_give_their_cause(hub, name, cause):
    with pytest.raises(UserError, match=f"{name} cannot be downloaded.*{cause}.*pretrained=null"):
        pretrained.read(name)
