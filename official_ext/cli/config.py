"""Print the resolved config as YAML."""

from collections.abc import Sequence

from official_ext.cli import shared

USAGE = "--experiment=NAME [--recipe=NAME] [--config_file=YAML] [--params_override=KEY=VALUE,...]"


def define(flags: shared.Flags) -> None:
    shared.define_experiment(flags)
    shared.define_training_flags(flags)
    shared.define_runtime(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    with shared.only_results_on_stdout():
        from official_ext.api import experiments

        config = experiments.load_config(**shared.keywords(flags))
    print(experiments.config_as_yaml(config), end="")
    return 0
