"""Registers experiments: ours, installed plug-ins', and those in files that the user names."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path

from official_ext.common import files, plugins
from official_ext.common.logs import log
from official_ext.config import register_recipe

_RECIPES = Path(__file__).parents[1] / "recipes"
_SHIPPED = (
    "classification",
    "detection",
    "instance_segmentation",
    "keypoints",
    "land_cover",
    "oriented",
    "segmentation",
)
_SUCCESSORS = {
    "vgg16_custom": "classify",
    "icnet_custom": "segment",
    "icnet_binary": "segment",
    "yolo_custom": "detect",
}


def point_to_successor(experiment: str) -> None:
    if successor := _SUCCESSORS.get(experiment):
        log.info("--experiment=%s usually scores higher on your own data than %s.", successor, experiment)


@functools.cache
def _register_installed() -> None:
    for name in _SHIPPED:
        importlib.import_module(f"official_ext.tasks.{name}.experiments")
    for path in _RECIPES.glob("*/*.yaml"):
        register_recipe(path.parent.name, path.stem, path)
    plugins.load_installed()


def register(imports: Sequence[files.PathLike] = ()) -> list[str]:
    """Makes every known experiment available. Returns `imports`, with files as absolute paths."""
    _register_installed()
    return plugins.load(imports)
