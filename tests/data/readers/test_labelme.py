"""LabelMe's JSON."""

import base64
import json

from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import CAT, image, objects, one
from tests.data.readers.writers import at, load, read_boxes, write


def test_parts_of_one_object_and_shapes_with_no_area(tmp_path):
    parts = [[[10, 20], [20, 20], [20, 25]], [[40, 25], [50, 30], [40, 30]]]
    shapes = [{"label": "cat", "group_id": 0, "points": points} for points in parts]
    shapes += [{"label": "eye", "shape_type": "point", "points": [[1, 1]]}, {"label": "__ignore__", "points": parts[0]}]
    shapes += [{"label": "ball", "shape_type": "circle", "points": [[20, 20], [23, 24]]}]
    source = one(tmp_path, "a.json", tools.labelme_json(shapes))
    assert source.classes == ("ball", "cat") and objects(source) == [[*CAT, ("ball", 15, 15, 25, 25)]]
    assert load(source).notes["shapes with no area (point), left out"] == 1


def test_labelme_files_apart_from_their_images_or_holding_them(tmp_path):
    document = json.loads(tools.labelme_json([{"label": "cat", "points": [[10, 20], [50, 20], [10, 30]]}]))
    data = base64.b64encode(image(tmp_path / "shots/a.jpg").read_bytes()).decode()
    write(tmp_path / "drawn/1.json", json.dumps({**document, "imagePath": "..\\shots\\a.jpg"}))
    write(tmp_path / "drawn/2.json", json.dumps({**document, "imageData": data}))
    assert objects(read_boxes(at(tmp_path))) == [CAT, CAT]
    write(tmp_path / "drawn/3.json", json.dumps(document))
    assert "3.json: its image, a.jpg, is not there" in load(read_boxes(at(tmp_path))).problems[0]
