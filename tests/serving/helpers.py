"""Models written in NumPy, whose right answers are plain, and small inputs."""

import contextlib
import importlib.util
import io
import json
import logging
import resource
import sys
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

import official_ext
from official_ext.common.logs import log
from official_ext.inference.predictor import Predictor
from official_ext.serving import output_paths
from official_ext.serving.shipped_formats import Onnx

PLACE = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, 600_000, 0, -10, 4_200_000)}


def model_of(run_batch, classes=("red", "green", "blue"), **metadata):
    known = {"classes": classes, "channels": 3, "raster": None, "margin": None, "network_input_size": [8, 8]}
    known = {**known, "statistics": {}, **metadata}
    return Predictor(run_batch, {**known, "outputs": run_batch(np.zeros((1, 8, 8, known["channels"]), np.uint8))})


def brightest_channel(images):
    return {"mask": images.argmax(axis=3).astype(np.int32)}


def mean_color(images):
    sums = images.sum(axis=(1, 2), dtype=np.float32) + 1e-3
    return {"probs": sums / sums.sum(axis=1, keepdims=True)}


def blocks(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def encoded(picture, form, orientation=None, endian=">", **options):
    if orientation:
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = endian, "A camera", orientation
        options["exif"] = exif.tobytes()
    stream = io.BytesIO()
    picture.save(stream, form, **options)
    return stream.getvalue()


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_raster(path, bands, **profile):
    height, width, count = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **{**PLACE, **profile}) as raster:
        raster.write(bands.transpose(2, 0, 1))
    return path


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read(1)


def place(location, model, text, overwrite=False):
    """Puts an export there whose model is a line of text."""
    with output_paths.staging(str(location), overwrite) as folder:
        (folder / "metadata.json").write_text(json.dumps({"export_format": text}))
        (folder / model).parent.mkdir(exist_ok=True)
        (folder / model).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def files_of_at_most(size):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def warnings_logged():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield messages
    finally:
        log.removeHandler(handler)


def in_openvino(path):
    """Loads an ONNX file as it is. The converter in OpenVINO's package would report its use over the network."""
    sys.modules["openvino.tools.ovc"] = None
    import onnx
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert not importlib.util.find_spec("openvino_telemetry")
    names = [output.name for output in onnx.load(path).graph.output]
    return lambda images: dict(zip(names, compiled(images).to_tuple(), strict=True))


def assert_same_in_openvino(export, images=None):
    """As the export's own check compares, with ONNX Runtime as the reference."""
    from official_ext.serving.checking import Agreement

    model = official_ext.load_model(export)
    agreement, run = Agreement(kinds=model.output_kinds), in_openvino(Path(export, "model.onnx"))
    reference = Onnx().load(Path(export, "model.onnx"))
    images = [blocks(120, 140, seed) for seed in range(2)] if images is None else images
    for batch in (images[:1], images):
        expected, found = (each(np.stack(batch)) for each in (reference, run))
        for row, image in enumerate(batch):
            own = ({name: value[row] for name, value in each.items()} for each in (expected, found))
            agreement.add(*own, image.shape[:2])
    assert agreement.max_difference and not agreement.faults and not agreement.excesses()
