"""List the experiments and their recipes."""

import textwrap
from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared
from official_ext.common.errors import UserError

USAGE = "[--experiment=NAME | --model_garden]"


def define(flags: shared.Flags) -> None:
    absl_flags.DEFINE_string("experiment", None, "Describe each recipe of this experiment.", flags)
    absl_flags.DEFINE_bool("model_garden", False, "Also list Model Garden's own vision experiments.", flags)


def _print_recipes(experiment: str, imports: Sequence[str]) -> None:
    recipes = official_ext.list_recipes(experiment, imports)
    if not recipes:
        print(f"{experiment} has no recipes. `official-ext config --experiment={experiment}` prints its defaults.")
    width = max(map(len, recipes), default=0) + 2
    for name, summary in recipes.items():
        print(textwrap.fill(f"{name:<{width}}{summary}", 120, subsequent_indent=" " * width))


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    if flags.experiment:
        if flags.model_garden:
            raise UserError("Give --experiment or --model_garden, not both.")
        _print_recipes(flags.experiment, flags["import"].value)
        return 0
    experiments = official_ext.list_experiments(**shared.keywords(flags, "experiment"))
    width = max(map(len, experiments))
    for name, summary in experiments.items():
        recipes = ", ".join(official_ext.list_recipes(name))
        print(f"{name:<{width}}  {summary}{f'  [{recipes}]' if recipes else ''}".rstrip())
    print("\nIn brackets: the names for --recipe. `official-ext list --experiment=NAME` describes them.")
    if not flags.model_garden:
        print("Model Garden's experiments (official.vision) work by name too: `official-ext list --model_garden`.")
    return 0
