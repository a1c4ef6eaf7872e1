"""`eval`."""

import json

from official_ext.auditing import ranking
from official_ext.common import files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.inference.output_folder import OutputFolder
from official_ext.serving import threshold
from official_ext.tasks import catalog
from official_ext.training import remote, trained
from official_ext.training.evaluator import Evaluation

EXAMPLES, SCORES = "examples.csv", "scores.json"


@quietly()
def evaluate(
    run: files.PathLike,
    *,
    data: files.PathLike | None = None,
    split: str | None = None,
    checkpoint: str | int | None = None,
    min_score: float | str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    imports: Paths = (),
    output: files.PathLike | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Scores a run's model, and changes nothing in the run.

    Args:
        data: Other data than the run's own.
        split: `train`, `validation` (the default) or `test`.
        checkpoint: `best`, `last` or a step; by default the best, where there is one.
        min_score: The threshold for precision, recall and F1. By default it is the one that `predict` uses.
        output: A folder for examples.csv, with each example's result, and scores.json, with the intervals and curves.
        overwrite: Whether to replace files in `output` that `eval` did not write, or that changed since.
    """
    threshold.check(min_score, as_list(params_override))
    if overwrite and not output:
        raise UserError("--overwrite: is only for --output. Name a folder, or leave this out.")
    folder = OutputFolder.for_files("eval", output, [EXAMPLES, SCORES], overwrite) if output else None
    catalog.register(as_list(imports))
    model = trained.load(remote.open_run(run), checkpoint, data, as_list(params_override), as_list(config_file))
    if min_score is not None:
        if model.task.min_score is None:
            raise threshold.not_taken()
        stored = model.scores().get(threshold.KEY)
        model.task = model.task.at_threshold(
            threshold.require_stored(stored) if isinstance(min_score, str) else min_score
        )
    log.info("Scoring %s", model.describe())
    model.open_data(split)
    model.require_unseen()
    if folder is None:
        return model.evaluate()
    evaluation, examples = ranking.review_split(model)
    folder.write(EXAMPLES, ranking.examples_table(evaluation, examples, model.task.info.classes))
    folder.write(SCORES, f"{json.dumps(evaluation.as_dict())}\n".encode())
    log.info("Wrote %s and %s in %s", EXAMPLES, SCORES, folder.path)
    return evaluation
