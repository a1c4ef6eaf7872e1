"""Which examples `eval` and the export's check score."""

from collections.abc import Callable

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.dataset import Dataset
from official_ext.data.source import SPLITS

_ALIASES = {"val": "validation", "valid": "validation", "training": "train"}


def name_of(split: str | None) -> str:
    """`--split` as one of SPLITS."""
    name = _ALIASES.get(split or "validation", split or "validation")
    if name not in SPLITS:
        raise UserError(f"--split: '{split}' is not one of {', '.join(SPLITS)}.")
    return name


def choose(dataset: Dataset, split: str | None, is_runs_data: Callable[[Dataset], bool]) -> None:
    """Makes `--split` the data set's `validation`. Of the data that a run trained on, only its share is scored."""
    name = name_of(split)
    if dataset.validation_origin == "holdout" and name != "test" and is_runs_data(dataset):
        dataset.validate_on_share(name)
    elif name != "validation":
        dataset.validate_on(name)
    elif dataset.validation_origin == "holdout":
        log.info("The data has no validation or test split, so all of it is scored.")
        dataset.validate_on("train")
    elif dataset.validation_origin == "test":
        log.info("The data has no validation split, so its test split is scored.")
