"""Classes from tables, lists and Label Studio. An image's grey level is its number, by which a test knows it again."""

import csv
import io
import json
import random

import numpy as np
import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from tests.data.readers.writers import at, configured, flat, load, write

PETS = {1: "cat", 2: "dog", 3: "cat"}
TAGS = {1: "cat+dog", 2: "dog", 3: "cat"}


def data(root, files, folder="train_images", count=3):
    for number in range(1, count + 1):
        write(root / folder / f"{number}.png", flat(number))
    for name, content in files.items():
        write(root / name, flat(content) if isinstance(content, int) else content)
    return root


def read(place, several=False, **fields):
    return readers.read(at(place, **fields), (kinds.MultiLabel() if several else kinds.Class(),))


def labels(source, split="train"):
    loaded = load(source, split)
    indices = [np.flatnonzero(each["labels"]) if "labels" in each else [each["label"]] for each in loaded.examples]
    return {level: "+".join(source.classes[i] for i in own) for level, own in zip(loaded.levels, indices, strict=True)}


def problems(source):
    return [str(problem) for own in source.problems.values() for problem in own]


SINGLE = {
    "kaggle": {"train.csv": "image_id,label\n1.png,cat\n2.png,dog\n3.png,cat\n", "test_images/1.png": 9},
    "no extensions": {"labels.csv": "id,breed\n1,cat\n2,dog\n3,cat\n", "test/1.png": 9},
    "beside a submission": {
        "trainLabels.csv": "id,label\n1,cat\n2,dog\n3,cat\n",
        "test.csv": "id\n1\n",
        "sample_submission.csv": "id,label\n1,dog\n",
    },
    "spreadsheet": {"Tiere.CSV": "\ufeffListe;\r\n;\r\nDatei;Tierart\r\n1.PNG;cat\r\n;\r\n2.png; dog\r\n3.png;cat"},
    "foreign paths": {"a.tsv": "path\tclass\nC:\\me\\1.png\tcat\n/x/train_images/2.png\tdog\nhttp://h/3.png?a=1\tcat"},
    "ids and names": {"a.csv": "class id,id,filepaths,labels\n0,3,1.png,cat\n1,1,2.png,dog\n0,2,3.png,cat\n"},
    "one-hot": {"train.csv": ",image,dog,cat\n0,1,0E+00,1E+00\n1,2,1.0,0.0\n2,3,0.0,1.0\n"},
    "roboflow": {
        "train_images/_classes.csv": "filename, cat, dog, Unlabeled\n1.png, 1, 0, 0\n2.png, 0, 1, 0\n3.png, 1, 0, 0"
    },
    "numbers and a names file": {"train.csv": "image,label\n1,0\n2,1.0\n3,0\n", "classes.txt": "cat\ndog\n"},
    "label studio": {
        "project-1.csv": "annotation_id,annotator,id,image,lead_time,pet\n"
        + "".join(f"7,1,{4 - n},/data/upload/1/0a1b2c3d-{n}.png,2.5,{name}\n" for n, name in PETS.items())
    },
    "columns in a yaml": {
        "meta/a.csv": "key,label,Pet kind\n1,x,1\n2,x,0\n3,y,1\n",
        "data.yaml": "train: {images: train_images, labels: meta/a.csv}\nnames: [dog, cat]\n"
        "columns: {image: key, label: pet_kind}",
    },
    "caffe": {"train.txt": "# pets\ntrain_images/1.png 0\n2.png  1\n3 0\n", "classes.txt": "cat\ndog\n"},
    "no header": {"labels.csv": "1.png,cat\n2.png,dog\n3.png,cat\n"},
    "label first": {"labels.csv": "cat;1.png\ndog;2.png\ncat;3.png\n"},
    "vertex": {"import.csv": "".join(f"TRAINING,gs://b/{n}.png,{name}\n" for n, name in PETS.items())},
    "list with a header": {"train.txt": "image label\n1.png cat\n2.png dog\n3.png cat\n"},
}
SEVERAL = {
    "spaces": "image_name,tags\n1,cat dog\n2,dog\n3,cat\n",
    "bars": "Image Index,Finding Labels,Age\n1.png,cat|dog,3\n2.png,dog,5\n3.png,cat,3\n",
    "commas": 'file,labels\n1,"cat, dog"\n2,dog\n3,cat\n',
    "python lists": "file;labels\n1;['cat', 'dog']\n2;['dog']\n3;['cat']\n",
    "numpy lists": "file,labels\n1,['cat' 'dog']\n2,['dog']\n3,['cat']\n",
    "label studio": 'image,choice\n1.png,"{""choices"": [""cat"", ""dog""]}"\n2.png,dog\n3.png,cat\n',
    "a row a label": "file,label\n1,cat\n2,dog\n3,cat\n1,dog\n",
    "a column a class": "file,cat,dog\n1,1,1\n2,0,1\n3,1,0\n",
    "celeba": "image_id,cat,dog\n1,1,1\n2,-1,1\n3,1,-1\n",
    "numbered columns": "file,label_1,label_2\n1,cat,dog\n2,dog,\n3,cat\n",
    "no header": "1.png,cat,dog\n2.png,dog\n3.png,cat\n",
    "list": "1.png cat dog\n2.png dog\n3.png cat\n",
}


@pytest.mark.parametrize("name", SINGLE)
def test_each_form_gives_the_same_examples(tmp_path, name):
    source = read(data(tmp_path, SINGLE[name]))
    assert labels(source) == PETS and list(source.splits) == ["train"]
    assert not problems(source) and not source.warnings


@pytest.mark.parametrize("name", SEVERAL)
def test_several_labels_are_read_as_such_or_refused(tmp_path, name):
    source = read(data(tmp_path, {"train.csv": SEVERAL[name]}), several=True)
    assert labels(source) == TAGS and not problems(source) and not source.warnings
    with pytest.raises(UserError, match=r"train\.csv: .*task\.multi_label=true"):
        read(tmp_path)


def test_single_labels_are_not_read_as_several_in_silence(tmp_path):
    source = read(data(tmp_path / "a", SINGLE["kaggle"]), several=True)
    assert "no image has more than one label" in source.warnings[0]
    with pytest.raises(UserError, match=r"Leave task\.multi_label unset"):
        read(data(tmp_path / "b", {"dog/1.png": 1}, "cat"), several=True)


@pytest.mark.parametrize(
    ("names", "is_doubtful"),
    [
        (["golden retriever", "labrador retriever", "pug"], False),
        (["ace of clubs", "ace of spades", "two of clubs", "two of spades"], False),
        (["rose", "desert rose", "tulip"], True),
        (["tench, Tinca tinca", "hen", "owl"], True),
    ],
)
def test_names_with_spaces_and_commas_stay_whole(tmp_path, names, is_doubtful):
    table = "file,labels\n" + "".join(f'{number},"{name}"\n' for number, name in enumerate(names, 1))
    source = read(data(tmp_path, {"train.csv": table}, count=4))
    assert list(labels(source).values()) == names and bool(source.warnings) == is_doubtful
    assert "is read as several labels" in read(tmp_path, several=True).warnings[0]


def test_the_data_yaml_or_the_classes_settle_a_separator(tmp_path):
    data(
        tmp_path, {"train.csv": "file,label\n1,hot dog\n2,dog\n3,hot\n", "b.csv": "file,label\n1,cat/dog\n2,dog\n3,cat"}
    )
    assert labels(read(tmp_path, classes=("dog", "hot", "hot dog")))[1] == "hot dog"
    assert labels(read(write(tmp_path / "a.yaml", "train: train.csv\nlabel_separator: none")))[1] == "hot dog"
    assert labels(read(write(tmp_path / "a.yaml", "train: b.csv\nlabel_separator: /"), several=True)) == TAGS


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "file,label,Data Set\n1,cat,Training\n2,dog,valid\n3,cat,train\n"},
        {"a.csv": "path,label,is_valid\n1,cat,False\n2,dog,True\n3,cat,False\n"},
        {
            "train.csv": "file,label\n1,cat\n3,cat\n",
            "val_labels.csv": "file,label\n2,dog\n",
            "all.csv": "file,label\n1,x",
        },
        {"train.txt": "1.png cat\n3.png cat\n", "val.txt": "2.png dog\n", "test.txt": "1.png\n"},
        {"labels.csv": "file,label\n1,cat\n3,cat\n7,dog\n", "val/7.png": 2},
        {"train.csv": "file,label\n1,cat\n3,cat\n", "valid/metadata.csv": "file_name,label\n1,dog", "valid/1.png": 2},
    ],
)
def test_splits(tmp_path, files):
    source = read(data(tmp_path, files))
    assert (labels(source), labels(source, "validation")) == ({1: "cat", 3: "cat"}, {2: "dog"})
    assert source.classes == ("cat", "dog") and not problems(source)


def test_a_file_as_data_and_as_input_path(tmp_path):
    table = data(tmp_path, SINGLE["kaggle"]) / "train.csv"
    assert labels(read(table)) == labels(readers.read(configured(train=table), (kinds.Class(),))) == PETS
    assert load(read(table, classes=("dog", "bee", "cat"))).each("label") == [2, 0, 2]


def test_an_image_of_the_same_name_is_not_taken_for_a_missing_one(tmp_path):
    table = "file,label\n1.png,cat\n4.png,dog\nred/5.png,dog\n6,cat\n2.png,#N/A\n3.png,\n"
    others = {"test_images/4.png": 4, "red/7.png": 7, "blue/5.png": 5, "red/6.png": 6, "blue/6.png": 6}
    source = read(data(tmp_path, {"train.csv": table, **others}))
    assert labels(source) == {1: "cat"}
    expected = ["line 3: there is no image", "line 4: there is no image", "line 5: '6' could be", "line 6: the label"]
    assert all(text in problem for text, problem in zip(expected, problems(source), strict=True))
    assert source.left_out == {str(tmp_path / "train_images/3.png"): "no label in train.csv"}


def test_one_slip_in_many_rows_is_a_problem_of_that_image(tmp_path):
    table = "file,label\n" + "".join(f"{n},{n % 2}\n" for n in range(1, 101)) + "7,0\n8,0\n"
    source = read(data(tmp_path, {"train.csv": table}, count=100))
    assert set(range(1, 101)) - labels(source).keys() == {7} and "7.png has the labels 1, 0" in problems(source)[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "file,diagnosis,target\n1,x,0\n2,y,0\n3,z,1\n"}, "any of the columns 'target', 'diagnosis'"),
        ({"a.csv": "file,colour,shape\n1,red,box\n2,red,ball\n"}, "which of the columns 'colour', 'shape'"),
        ({"a.csv": "file,label\n1,cat\n", "b.csv": "file,label\n1,dog\n"}, "both a.csv and b.csv"),
        ({"a.csv": "file,target\n" + "".join(f"1,0.{n}1\n" for n in range(30))}, "does not look like classes"),
        ({"a.csv": "file,class,xmin,ymin,xmax,ymax\n1.png,cat,1,1,4,4\n"}, "no classification data"),
        ({"train.txt": "1.png 1,1,40,40,0\n"}, "no classification data"),
        ({"train.txt": "1.png 2.png\n"}, "no classification data"),
        ({"a.csv": "file,label\nx.png,cat\n"}, "there is no image 'x.png'"),
    ],
)
def test_what_is_ambiguous_or_not_classes_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(data(tmp_path, files))


@pytest.mark.parametrize(
    "files",
    [
        {"info.csv": "file,photographer\n1.png,Ann\n4.png,Bo\n"},
        {"blurred.csv": "file,label\ncat/1.png,cat\n"},
        {"train.txt": "cat/1.png 0\ndog/4.png 1\n"},
        {"labels.txt": "1 dog\n2 cat\n"},
        {"test.csv": "file,label\n1.png,dog\n"},
    ],
)
def test_class_folders_are_read_where_a_file_adds_nothing(tmp_path, files):
    source = read(data(tmp_path, {"dog/4.png": 4, **files}, "cat"))
    assert labels(source) == {1: "cat", 2: "cat", 3: "cat", 4: "dog"} and not source.warnings


def test_a_table_that_disagrees_with_the_folders_is_read_and_says_so(tmp_path):
    source = read(data(tmp_path, {"monday/4.png": 4, "labels.csv": "id,label\n1,cat\n2,dog\n4,cat\n"}, "friday"))
    assert (
        labels(source) == {1: "cat", 2: "dog", 4: "cat"} and "could also be read as class_folders" in source.warnings[0]
    )


def test_a_list_with_further_numbers_and_masks_of_the_same_names(tmp_path):
    lines = [f"{n} {n % 3 + 1} 1 7\n" for n in range(1, 25)]
    lists = {"trainval": lines[:12], "test": lines[12:], "list": lines}
    files = {f"annotations/{name}.txt": "".join(own) for name, own in lists.items()}
    source = read(data(tmp_path, {**files, "annotations/trimaps/1.png": 99}, "images", 24))
    assert labels(source) == {n: str(n % 3 + 1) for n in range(1, 13)} and len(labels(source, "test")) == 12
    assert "The first is read as its class" in source.warnings[0]


@pytest.mark.parametrize(("cells", "warning"), [("cat cat. cat", "'cat' and 'cat.'"), ("1 two 1", "but for 'two'")])
def test_mistyped_labels_are_named(tmp_path, cells, warning):
    table = "id,label\n" + "".join(f"{number},{cell}\n" for number, cell in enumerate(cells.split(), 1))
    assert warning in read(data(tmp_path, {"a.csv": table})).warnings[0]


@pytest.mark.parametrize("has_header", [True, False], ids=["class_csv", "class_lists"])
def test_random_tables_read_back(tmp_path, has_header):
    rng = random.Random(has_header)
    names = [f"{rng.choice(['a b', 'é', 'x.y', '00'])}{number}" for number in range(1, 7)]
    for number, name in enumerate(names, 1):
        write(tmp_path / "images" / f"{name}.png", flat(number))
    for _ in range(60):
        several, inner = rng.random() < 0.5, rng.choice("|;,")
        classes = rng.sample(["cat", "big dog", "None", "10", "猫", "o'clock"], 3)
        truth = [rng.sample(classes, rng.randint(1, 3) if several else 1) for _ in names[:-2]]
        truth += [classes[:1], classes[:2] if several else classes[1:2]]
        paths = [rng.choice(["", "images/", "./images/"]) + name + rng.choice(["", ".png"]) for name in names]
        rows = rng.sample([[path, inner.join(own)] for path, own in zip(paths, truth, strict=True)], len(names))
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t")).writerows([["File Name", "LABEL"]] * has_header + rows)
        source = read(write(tmp_path / "train.csv", text.getvalue()).parent, several)
        found = {level: set(own.split("+")) for level, own in labels(source).items()}
        assert found == dict(enumerate(map(set, truth), 1)) and not problems(source), text.getvalue()
        assert source.format == ("class_csv" if has_header else "class_lists")


def annotation(names, field="choice", **more):
    return {"result": [{"from_name": field, "type": "choices", "value": {"choices": names}}], **more}


def tasks(annotations):
    return [
        {"id": n, "data": {"image": f"/data/upload/1/0a1b2c3d-{n}.png"}, "annotations": own}
        for n, own in enumerate(annotations, 1)
    ]


def test_random_label_studio_exports_read_back(tmp_path):
    rng = random.Random(0)
    data(tmp_path, {}, "images", 5)
    for _ in range(30):
        several = rng.random() < 0.5
        truth = [rng.sample(["a, b", "big dog", "猫"], rng.randint(1, 3) if several else 1) for _ in range(4)]
        if rng.random() < 0.5:
            others = [annotation(["x"], was_cancelled=True, updated_at="3"), annotation(["y"], updated_at="1")]
            export = tasks([*(rng.sample([annotation(own, updated_at="2"), *others], 3) for own in truth), []])
        else:
            export = [
                {
                    "image": f"/data/local-files/?d=images%2F{n}.png",
                    "annotation_id": n,
                    "pet": {"choices": own} if own[1:] else own[0],
                }
                for n, own in enumerate(truth, 1)
            ] + [{"image": "s3://b/5.png", "id": 5}]
        source = read(write(tmp_path / "project-1.json", json.dumps(export)).parent, several)
        assert {level: set(own.split("+")) for level, own in labels(source).items()} == dict(
            enumerate(map(set, truth), 1)
        )
        assert source.left_out == {str(tmp_path / "images/5.png"): "not yet labelled"} and not problems(source)


def test_label_studios_questions_are_not_mixed(tmp_path):
    both = [
        [{"result": annotation([name], "pet")["result"] + annotation(["yes"], "sharp")["result"]}]
        for name in PETS.values()
    ]
    data(tmp_path, {"export.json": json.dumps(tasks(both))})
    with pytest.raises(UserError, match=r"several questions \(pet, sharp\)"):
        read(tmp_path)
    assert labels(read(write(tmp_path / "data.yaml", "train: export.json\ncolumns: {label: pet}"))) == PETS
