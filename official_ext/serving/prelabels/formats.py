"""Which format holds which kind."""

from collections.abc import Mapping, Sequence

from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.kinds import Kind
from official_ext.serving.predictor import Predictor
from official_ext.serving.prelabels import coco, label_studio, voc, yolo
from official_ext.serving.prelabels.layout import Layout

# By `--labels`, and then by `Kind.annotates`.
FORMATS: Mapping[str, Mapping[str, type[Layout]]] = {
    "coco": {"boxes": coco.Coco, "masks": coco.Coco},
    "yolo": {"boxes": yolo.Yolo, "masks": yolo.Yolo, "one class an image": yolo.ClassFolders},
    "voc": {"boxes": voc.VocBoxes, "masks": voc.VocMasks},
    "label_studio": {
        "boxes": label_studio.Rectangles,
        "masks": label_studio.Brushes,
        "one class an image": label_studio.OneChoice,
        "several classes an image": label_studio.Choices,
    },
}


def require_known(name: str) -> None:
    if name not in FORMATS:
        raise UserError(f"--labels: '{name}' is not a format. {suggest(name, FORMATS)}")


def _fault(name: str, form: str, classes: Sequence[str]) -> str | None:
    if form not in FORMATS[name]:
        return f"cannot hold {form}"
    bad = FORMATS[name][form].bad_name(classes)
    return None if bad is None else f"cannot hold the class name '{bad}'"


def choose(name: str, model: Predictor, classes: Sequence[str]) -> tuple[Kind, type[Layout]]:
    """The kind of output that becomes the labels, and what writes it."""
    if model.takes_rasters:
        raise UserError(
            "--labels: labelling tools take pictures, and this model takes rasters. Leave the flag out: its GeoTIFFs"
            " can be corrected in a GIS, and read as masks."
        )
    kind = next((kind for kind in model.expected_kinds if kind.annotates), None)
    if kind is None or kind.annotates is None or not classes:
        raise UserError("--labels: this model gives no boxes, masks or classes. Leave the flag out.")
    if fault := _fault(name, kind.annotates, classes):
        others = [f"--labels={other}" for other in FORMATS if not _fault(other, kind.annotates, classes)]
        raise UserError(f"--labels: {name} {fault}. Use {' or '.join(others)}.")
    if rest := [type(other).__name__ for other in model.expected_kinds if other is not kind]:
        log.warning("--labels holds the model's %s, and leaves out its %s.", kind.annotates, ", ".join(rest))
    return kind, FORMATS[name][kind.annotates]
