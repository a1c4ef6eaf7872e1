import csv
import io
import random

import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers.parsers import tables

USUAL = {"image": tables.IMAGE_NAMES, "label": ("label", "class")}


def read(tmp_path, text, chosen=None, encoding="utf-8"):
    path = tmp_path / "labels.csv"
    path.write_bytes(text.encode(encoding))
    table, problems = tables.find(str(path), USUAL, USUAL, chosen), []
    return table and [(table.cell(row, "image"), table.cell(row, "label")) for row in table.rows(problems)], problems


def test_any_table_reads_back_however_a_spreadsheet_saves_it(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        pairs = [(f"{i}.jpg", "é" + "".join(rng.choices('ab,;\t|" \n', k=rng.randrange(5))) + "x") for i in range(4)]
        header = [rng.choice(["image_id", "Image ID", "FILENAME "]), rng.choice(["label", "Class"]), "notes"]
        order = rng.sample(range(3), 3)
        rows = [[row[place] for place in order] for row in [header, *([*pair, ""] for pair in pairs)]]
        rows.insert(rng.randrange(1, 6), rng.choice([[], ["", "", ""], ["  "], rows[0]]))
        above = rng.choice([[], [["Images"], []], [["File", "export 3"], ["By", "me, myself"]]])
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=rng.choice(",;\t|"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        ).writerows(above + rows)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        assert read(tmp_path, text.getvalue(), encoding=encoding) == (pairs, [])


def test_chosen_columns_win_over_usual_names(tmp_path):
    text = "file,label,Pet breed\na.jpg,dog,pug\n"
    assert read(tmp_path, text, {"label": ["pet_breed"]})[0] == [("a.jpg", "pug")]
    with pytest.raises(UserError, match="no column 'bread'"):
        read(tmp_path, text, {"label": ["bread"]})
    with pytest.raises(UserError, match="Did you mean 'label'"):
        read(tmp_path, text, {"lable": ["label"]})


def test_a_row_with_too_many_cells_is_a_problem_on_its_line(tmp_path):
    rows, problems = read(tmp_path, "Title\n\nfile,label\na.jpg,cat,dog\nb.jpg,cat\n")
    assert rows == [("b.jpg", "cat")]
    assert "line 4: has 3 cells for 2 columns" in problems[0].message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file,label\na.jpg,"cat\nb.jpg,dog\n', "line 2 is not CSV"),
        ("file,label,Label\na.jpg,cat,dog\n", "two columns are called 'label'"),
        ("file,label" + ",x" * tables.MAX_COLUMNS, "limit of 20,000 columns"),
    ],
    ids=["open quote", "twin columns", "too wide"],
)
def test_a_table_that_cannot_be_read_rightly_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_only_a_table_of_labels_must_be_utf_8(tmp_path):
    assert read(tmp_path, "où,quand\nici,hier\n", encoding="cp1252")[0] is None
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        read(tmp_path, "file,label\na.jpg,café\n", encoding="cp1252")
