"""Boxes in CSV files."""

import numpy as np
import pytest

from official_ext.common.errors import UserError
from tests.data.readers.tool_exports import BOX, CAT, NAMES, files, image, objects, one
from tests.data.readers.writers import at, of_format, read_boxes, write


@pytest.mark.parametrize(
    "text",
    [
        "Boxes of May\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\n;;;;;\nD:\\set\\a.jpg;cat;10,0;20;50;30\n",
        "image_id,class,x,y,width,height\na,cat,10,20,40,10",
        "image,label,x0,y0,x1,y1\na.jpg,cat,10,20,50,30",
        "image,label,x1,y1,x2,y2\na.jpg,cat,10,20,50,30",
        'image_id,width,height,bbox,category\na,80,50,"[10.0, 20.0, 40.0, 10.0]",cat',
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,20,40,10,a.jpg,80,50",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.125,0.625,0.4,0.6",
        "image,class,x_center,y_center,width,height\na.jpg,cat,0.375,0.5,0.5,0.2",
        "a.jpg,10,20,50,30,cat",
    ],
    ids=lambda text: text[:24],
)
def test_tables_of_boxes(tmp_path, text):
    assert objects(one(tmp_path, "boxes.csv", text)) == [CAT]


def test_a_table_of_class_numbers_beside_a_folder_for_each_split(tmp_path):
    for split in ("train", "test"):
        image(tmp_path / f"{split}_images/a.jpg")
    write(tmp_path / "train.csv", "image_id,class_id,x_min,y_min,x_max,y_max\na,2,10,20,50,30")
    assert objects(read_boxes(at(tmp_path))) == [[("2", *BOX)]]
    assert objects(read_boxes(at(tmp_path, classes=NAMES))) == [CAT]


def test_a_table_with_its_own_columns_and_splits(tmp_path):
    for name in "abc":
        image(tmp_path / f"pictures/{name}.jpg")
    rows = "a,cat,10,20,50,30,train\nb,,,,,,train\nc,cat,10,20,50,30,val"
    write(tmp_path / "t.csv", f"foto,tier,left,top,right,bottom,split\n{rows}")
    with pytest.raises(UserError, match="no column of images"):
        read_boxes(at(tmp_path))
    write(tmp_path / "data.yaml", "train: {images: pictures, labels: t.csv}\ncolumns: {image: foto, label: tier}")
    source = read_boxes(at(tmp_path))
    assert objects(source) == [CAT, []] and objects(source, "validation") == [CAT]


def test_a_table_whose_boxes_could_all_be_corners(tmp_path):
    rows = "".join(f'\na.jpg,cat,"[{n}, 1, 20, 20]"' for n in range(10))
    with pytest.raises(UserError, match=r"task\.data\.format\.box_format=xyxy"):
        read_boxes(files(tmp_path, {"x.csv": f"image,class,bbox{rows}"}))
    source = read_boxes(at(tmp_path, format="box_table", format_options={"box_format": "xyxy"}))
    assert objects(source)[0][9] == ("cat", 9, 1, 20, 20)
    np.testing.assert_equal(objects(read_boxes(of_format(2, tmp_path)))[0][9], ("cat", 9, 1, 29, 21))
