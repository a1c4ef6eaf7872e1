"""`eval`."""

import json

from official_ext.auditing import reviewing
from official_ext.common import files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.common.quiet import quietly
from official_ext.serving.output_folder import OutputFolder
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
        output: A folder for examples.csv, with each example's result, and scores.json, with the intervals and curves.
        overwrite: Whether to replace files in `output` that `eval` did not write, or that changed since.
    """
    if overwrite and not output:
        raise UserError("--overwrite: is only for --output. Name a folder, or leave this out.")
    folder = OutputFolder.for_files("eval", output, [EXAMPLES, SCORES], overwrite) if output else None
    catalog.register(as_list(imports))
    model = trained.load(remote.open_run(run), checkpoint, data, as_list(params_override), as_list(config_file))
    log.info("Scoring %s", model.describe())
    model.open_data(split)
    model.require_unseen()
    if folder is None:
        return model.evaluate()
    evaluation, examples = reviewing.review_split(model)
    folder.write(EXAMPLES, reviewing.examples_table(evaluation, examples, model.task.info.classes))
    folder.write(SCORES, f"{json.dumps(evaluation.as_dict())}\n".encode())
    log.info("Wrote %s and %s in %s", EXAMPLES, SCORES, folder.path)
    return evaluation
