"""`audit`."""

import dataclasses
from typing import Any, NamedTuple

from PIL import Image

from official_ext.auditing import page, ranking
from official_ext.common import display, files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.data.dataset import split_name
from official_ext.inference.output_folder import OutputFolder
from official_ext.kinds import AuditedSplit
from official_ext.reporting.console import format_score
from official_ext.tasks import catalog
from official_ext.training import remote, trained

SUSPECTS, DUPLICATES, PAGE = "suspects.csv", "duplicates.csv", "suspects.html"
MOST_SHOWN = 1000

_PRINTED = 5


class Suspect(NamedTuple):
    """A row of suspects.csv."""

    file_name: str
    score: float
    reason: str


@dataclasses.dataclass(frozen=True)
class AuditResult(display.Shown):
    """What `audit` wrote into the folder `output`.

    Attributes:
        suspects: Every example of the split, the worst first.
        num_likely: How many have labels that score 0.5 or more.
        num_duplicates: How many have a near-duplicate in another split; None if those were not looked for.
    """

    output: str
    page: str
    split: str
    num_likely: int
    num_duplicates: int | None
    suspects: list[Suspect]
    previews: list[tuple[str, Image.Image]] = dataclasses.field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        repeats = (
            "" if self.num_duplicates is None else f", {self.num_duplicates:,} with a near-duplicate in another split"
        )
        head = f"{len(self.suspects):,} {self.split} examples: {self.num_likely:,} with suspect labels{repeats}."
        first = [f"  {score:.2f}  {name}: {reason}" for name, score, reason in self.suspects[:_PRINTED]]
        return "\n".join([head, *map(display.printable, first), f"See {self.page}, and {SUSPECTS} beside it."])

    def picture(self) -> display.Picture:
        """The first suspects, with their labels."""
        return display.sheet(self.previews)

    def as_dict(self) -> dict[str, Any]:
        """Without the suspects themselves, which are in the file."""
        facts = {name: value for name, value in vars(self).items() if name not in ("suspects", "previews")}
        return {**facts, "num_examples": len(self.suspects)}


@quietly()
def audit(
    run: files.PathLike,
    output: files.PathLike,
    *,
    data: files.PathLike | None = None,
    split: str | None = None,
    top: int = 60,
    duplicates: bool = True,
    checkpoint: str | int | None = None,
    params_override: OverrideLayers = (),
    imports: Paths = (),
    overwrite: bool = False,
) -> AuditResult:
    """Ranks a split's labels by how likely they are wrong, and writes suspects.csv and a page into `output`.

    Args:
        data: Other data than the run's own.
        split: `train`, `validation` (the default) or `test`.
        top: How many suspects the page shows.
        duplicates: Whether to look for the split's images in the other splits, which reads all of those.
        overwrite: Whether to replace files in `output` that `audit` did not write, or that changed since.
    """
    if not 0 <= top <= MOST_SHOWN:
        raise UserError(f"--top: must be from 0 to {MOST_SHOWN}, not {top}.")
    name = split_name(split)
    folder = OutputFolder.for_files("audit", output, [SUSPECTS, DUPLICATES, PAGE], overwrite)
    catalog.register(as_list(imports))
    model = trained.load(remote.open_run(run), checkpoint, data, as_list(params_override))
    log.info("Auditing with %s", model.describe())
    model.open_data(split)
    evaluation, examples = ranking.review_split(model, for_audit=True)
    score = model.task.best_metric, evaluation.metrics.get(model.task.best_metric)
    log.info("On these labels the model's %s is %s.", score[0], format_score(score[1]))
    dataset = model.task.dataset
    assert dataset
    name = name if dataset.validation_origin == "holdout" else dataset.validation_origin
    found = ranking.find_duplicates(dataset, name) if duplicates else {}
    ranked = ranking.rank(examples, AuditedSplit(model.task.info.classes, is_training=name == "train"), found)
    suspects = [Suspect(each.name, each.score, each.reason) for each in ranked]
    folder.write(SUSPECTS, ranking.as_csv(Suspect._fields, suspects))
    if duplicates:
        folder.write(DUPLICATES, ranking.duplicates_table(found, dataset["validation"].summary.names))
    else:
        folder.remove_stale([DUPLICATES] if (folder.path / DUPLICATES).is_file() else [])
    text, previews = page.render(model, name, score, ranked, found if duplicates else None, top)
    folder.write(PAGE, text.encode(errors="backslashreplace"))
    likely = sum(each.suspicion.score >= ranking.LIKELY for each in ranked)
    repeats = len(found) if duplicates else None
    return AuditResult(str(folder.path), str(folder.path / PAGE), name, likely, repeats, suspects, previews)
