import numpy as np
import pytest

from official_ext.serving.checking import Agreement

BOXES = {
    "detection_boxes": np.float32([[0.1, 0.1, 0.5, 0.5], [0.4, 0.4, 0.9, 0.9], [0, 0, 0, 0]]),
    "detection_scores": np.float32([0.9, 0.8, 0]),
    "detection_classes": np.int32([0, 1, 0]),
    "num_detections": np.int32(2),
}
CLEAR = {"logits": np.float32([1, 2]), "classes": np.int32(1)}
TIED = {"logits": np.float32([1, 1.000001]), "classes": np.int32(1)}


@pytest.mark.parametrize(
    ("expected", "change", "passes"),
    [
        (BOXES, {name: value[[1, 0, 2]] for name, value in BOXES.items() if value.ndim}, True),
        (BOXES, {"detection_boxes": BOXES["detection_boxes"] + 0.004}, True),
        (BOXES, {"detection_boxes": BOXES["detection_boxes"] + 0.006}, False),  # 1.2 of 200 pixels
        (BOXES, {"detection_classes": np.int32([0, 0, 0])}, False),
        (BOXES, {"detection_scores": np.float32([0.9, 0.7, 0])}, False),
        (BOXES, {"num_detections": np.int32(0)}, False),
        (BOXES, {"num_detections": np.int32(3)}, False),
        (CLEAR, {"logits": np.float32([1, 2.0001])}, True),
        (CLEAR, {"logits": np.float32([1, 2.01])}, False),
        (CLEAR, {"logits": np.float32([1, np.nan])}, False),
        (CLEAR, {"logits": np.float32([1, 2, 3])}, False),
        (CLEAR, {"classes": np.int32(0)}, False),
        (TIED, {"classes": np.int32(0)}, True),
    ],
)
def test_only_rounding_passes(expected, change, passes):
    agreement = Agreement()
    agreement.add(expected, {**expected, **change}, (100, 200))
    assert (not agreement.faults and not agreement.excesses()) == passes


def test_a_quantised_model_is_compared_on_its_confident_boxes():
    agreement = Agreement(quantized=True)
    agreement.add(BOXES, {**BOXES, "detection_boxes": BOXES["detection_boxes"] + [[0.02], [0.2], [0]]}, (100, 200))
    assert agreement.equal_share == {"detections": 0.5}
    assert agreement.max_difference == {"box_pixels": pytest.approx(4, abs=1e-3)}
