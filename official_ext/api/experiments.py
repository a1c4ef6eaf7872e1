"""`list` and `config`."""

import inspect
from collections.abc import Sequence

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.config import ExperimentConfig, length, loading, locations, saving
from official_ext.tasks import catalog


def list_experiments(imports: Paths = ()) -> dict[str, str]:
    """Each registered experiment's name, with the first line of its docstring."""
    catalog.register(as_list(imports))
    factories = sorted(loading.registered_experiments().items())
    return {name: (inspect.getdoc(factory) or "").partition("\n")[0] for name, factory in factories}


def load_config(
    experiment: str | None = None,
    *,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    data: files.PathLike | None = None,
    strategy: str | None = None,
    workers: int | None = None,
    gin_file: Paths = (),
    gin_params: str | Sequence[str] = (),
    imports: Paths = (),
) -> ExperimentConfig:
    """Builds and checks a config. The arguments are the command line's flags, applied in this order.

    Args:
        params_override: `key=value` pairs, YAML, a YAML file's path or a dict; or a list of these.

    Raises:
        UserError: Naming the key or file that is wrong.
    """
    catalog.register(as_list(imports))
    gin = [*(files.read_text(path, safe_yaml.MAX_BYTES) for path in as_list(gin_file)), *as_list(gin_params)]
    flags = {"runtime.distribution_strategy": strategy, "runtime.workers": workers, "gin": gin or None}
    overrides = [*as_list(params_override), {key: value for key, value in flags.items() if value is not None}]
    config = loading.build_config(experiment, as_list(config_file), overrides)
    return locations.with_data(config, data)


def config_as_yaml(config: ExperimentConfig) -> str:
    """What `official-ext config` prints."""
    return saving.to_yaml(config, length.derived_settings(config))
