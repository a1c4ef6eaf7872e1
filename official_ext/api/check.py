"""`check`."""

from official_ext.api.experiments import load_config
from official_ext.common import files
from official_ext.common.arguments import ImageSize, OverrideLayers, Paths
from official_ext.common.errors import UserError
from official_ext.common.logs import quietly
from official_ext.config import auto
from official_ext.data import checks
from official_ext.data.splits.record import History
from official_ext.training import auto_settings, models, seen


@quietly()
def check(
    experiment: str | None = None,
    *,
    data: files.PathLike | None = None,
    recipe: str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: ImageSize | None = None,
    tile_size: int | None = None,
    backbone: str | None = None,
    imports: Paths = (),
) -> checks.Findings:
    """Decodes every file as `train` would, into the cache. Bad files are returned as `problems`, not raised."""
    config = load_config(
        experiment,
        recipe=recipe,
        config_file=config_file,
        params_override=params_override,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        image_size=image_size,
        tile_size=tile_size,
        backbone=backbone,
        data=data,
        imports=imports,
    )
    before = seen.inherited(config)
    chosen = auto_settings.with_reasons(config)
    task = models.make_task(auto_settings.applied(config, {key: each.value for key, each in chosen.items()}))
    task = task.with_history(History(lambda: before))
    if task.dataset is None:
        raise UserError(f"{config.experiment} reads its own data, so there is nothing to check. Train it instead.")
    warnings, found = task.size_warnings(), checks.examine(task.dataset)
    found.warnings += warnings
    if (tiles := chosen.get(auto.TILE_SIZE)) and tiles.value:
        found.warnings.append(auto_settings.describe(auto.TILE_SIZE, tiles))
    found.warnings += [auto_settings.describe(key, each) for key, each in chosen.items() if key in auto.ORIENTATION]
    return found
