"""A sweep replaces only what it wrote."""

import pytest

import official_ext
from official_ext import UserError
from tests.tuning.helpers import write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["best.yaml", "sweep.json", "report.html", "study.db", "study.journal", "mlflow.json", "trial-000/notes"]
)
def test_a_users_file_in_the_way_is_refused_before_any_work(tmp_path, name):
    # The data is missing, so this error shows that it was not opened.
    path = write(tmp_path, data="/no/such/data")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"would write: {name.partition('/')[0]}. Nothing was changed"):
        official_ext.tune(path, model_dir=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_our_own_directory_goes_on_unless_a_file_in_it_became_the_users(tmp_path, fake_trials):
    folder = tmp_path / "sweep [a]"
    folder.mkdir()
    path = write(folder, trials=1, overrides={"tracking.report": True})
    official_ext.tune(path, model_dir=folder)
    for name in ("best.yaml", "report.html"):
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace("train_steps: 4", "train_steps: 4000") if "yaml" in name else "mine")
        with pytest.raises(UserError, match=f"would write: {name}"):
            official_ext.tune(path, model_dir=folder, trials=2)
        (folder / name).write_text(text)
    assert len(official_ext.tune(path, model_dir=folder, trials=2).summary.trials) == 2
