"""`eval`."""

from official_ext.common import files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.logs import log
from official_ext.common.quiet import quietly
from official_ext.tasks import catalog
from official_ext.training import remote, trained
from official_ext.training.evaluator import Evaluation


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
) -> Evaluation:
    """Scores a run's model, and changes nothing in the run.

    Args:
        data: Other data than the run's own.
        split: `train`, `validation` (the default) or `test`.
        checkpoint: `best`, `last` or a step; by default the best, where there is one.
    """
    catalog.register(as_list(imports))
    model = trained.load(remote.open_run(run), checkpoint, data, as_list(params_override), as_list(config_file))
    log.info("Scoring %s", model.describe())
    model.open_data(split)
    return model.evaluate()
