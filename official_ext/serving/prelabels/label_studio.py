"""Label Studio's tasks with predictions, and the labelling config that shows them."""

import json
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from lxml import etree
from lxml.builder import E

from official_ext.kinds import Annotation
from official_ext.kinds.canvas import palette
from official_ext.serving.prelabels import regions
from official_ext.serving.prelabels.layout import DATA_YAML, Entry, Layout, Picture, pixel_boxes
from official_ext.serving.tables import read_json_list, write_json_list

_TASKS, _CONFIG = "tasks.json", "labeling_config.xml"
_IMAGE, _CONTROL = "image", "label"
# Where the server's document root is the output folder.
_LOCAL_FILES = "/data/local-files/?d="


class _LabelStudio(Layout):
    """A subclass names its control's tag in the config, the tag of each class in it, and its further attributes."""

    subfolders, lists = ("images",), (_TASKS, _CONFIG, DATA_YAML)
    control: ClassVar[str]
    item: ClassVar[str] = "Label"
    attributes: ClassVar[dict[str, str]] = {}

    def _result(self, picture: Picture | None, labels: list[int], **value: Any) -> dict[str, Any]:
        """With a picture it is a region of it."""
        kind = self.control.lower()
        size = {"original_width": picture.width, "original_height": picture.height} if picture else {}
        names = [self.classes[label] for label in labels]
        return {"type": kind, "from_name": _CONTROL, "to_name": _IMAGE, **size, "value": {**value, kind: names}}

    def _task(self, number: int, entry: Entry) -> str:
        results = [{"id": f"{number}-{place}", **result} for place, result in enumerate(entry.kept)]
        prediction = {"model_version": "official-ext", "score": round(1 - entry.uncertainty, 6), "result": results}
        data = {_IMAGE: _LOCAL_FILES + urllib.parse.quote(entry.picture.path)}
        return json.dumps({"data": data, "predictions": [prediction]})

    def earlier(self) -> Callable[[Picture], Entry | None]:
        kept = {}
        with self.folder.reading_own(_TASKS) as lines:
            next(lines, None)
            for task in read_json_list(lines):
                path = urllib.parse.unquote(task["data"][_IMAGE].removeprefix(_LOCAL_FILES))
                results = task["predictions"][0]["result"]
                kept[path] = [{key: value for key, value in result.items() if key != "id"} for result in results]
        return lambda picture: Entry(picture, 0, kept[picture.path]) if picture.path in kept else None

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        with self.folder.writing_text(_TASKS) as file:
            write_json_list(file, (self._task(number, entry) for number, entry in enumerate(entries(), 1)))
        control = E(self.control, name=_CONTROL, toName=_IMAGE, **self.attributes)
        for name, color in zip(self.classes, palette(len(self.classes)), strict=True):
            shade = {"background": f"#{color.tobytes().hex()}"} if self.item == "Label" else {}
            control.append(E(self.item, value=name, **shade))
        view = E.View(E.Image(name=_IMAGE, value=f"${_IMAGE}", zoom="true"), control)
        self.folder.write(_CONFIG, etree.tostring(view, encoding="utf-8", pretty_print=True))
        self.write_data_yaml(train=_TASKS)


class Rectangles(_LabelStudio):
    control = "RectangleLabels"

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        results, across, down = [], 100 / picture.width, 100 / picture.height
        for label, score, left, top, right, bottom in pixel_boxes(annotation, picture):
            place = {"x": left * across, "y": top * down, "width": (right - left) * across}
            place["height"] = (bottom - top) * down
            percent = {name: round(value, 6) for name, value in place.items()}
            results.append({**self._result(picture, [label], **percent, rotation=0), "score": score})
        return results


class Brushes(_LabelStudio):
    control = "BrushLabels"

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        assert annotation.mask is not None
        found = regions.by_class(annotation.mask, self.classes)
        return [self._result(picture, [label], format="rle", rle=regions.brush(pixels)) for label, pixels in found]


class OneChoice(_LabelStudio):
    control, item = "Choices", "Choice"
    attributes: ClassVar[dict[str, str]] = {"choice": "single"}

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        return [self._result(None, list(annotation.classes))] if annotation.classes else []


class Choices(OneChoice):
    attributes: ClassVar[dict[str, str]] = {"choice": "multiple"}
