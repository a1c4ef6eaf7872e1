"""The manual's request to TensorFlow Serving, read by the rules of its RESTful API's row format."""

import base64
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

import official_ext
from tests.serving.helpers import blocks, save

MANUAL = Path(__file__).parents[2] / "docs/guides/export.md"
JSON_TYPES = (tf.bool, tf.string, tf.uint8, tf.int32, tf.int64, tf.float32, tf.float64)


def test_the_manuals_request_fits_the_saved_model(exported, tmp_path):
    image, folder = save(tmp_path / "cat.jpg", blocks(20, 30)), exported("icnet_pets", "saved_model")
    line = re.search(r"^(printf .*) \|$", MANUAL.read_text(), re.MULTILINE)[1]
    encoded = json.loads(subprocess.check_output(["sh", "-c", line], cwd=tmp_path))
    assert set(encoded) == {"signature_name", "instances"}
    expected = official_ext.load_model(folder)(image)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(folder / "saved_model")).signature_def
        for request in (encoded, {"instances": [np.array(Image.open(image)).tolist()]}):
            signature = signatures[request.get("signature_name", "serving_default")]
            assert signature.method_name == "tensorflow/serving/predict"
            (only_input,) = signature.inputs.values()  # Otherwise an instance would have to name them.
            assert all(tf.as_dtype(each.dtype) in JSON_TYPES for each in (only_input, *signature.outputs.values()))
            rows = [
                base64.b64decode(row["b64"], validate=True) if "b64" in row else row for row in request["instances"]
            ]
            outputs = session.run(
                {name: each.name for name, each in signature.outputs.items()}, {only_input.name: rows}
            )
            assert {name: len(value) for name, value in outputs.items()} == {"logits": 1, "mask": 1}
            np.testing.assert_allclose(outputs["logits"][0], expected["logits"], atol=1e-4)
