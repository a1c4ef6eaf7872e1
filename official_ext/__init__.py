"""Config-driven vision experiments on TensorFlow Model Garden.

Each verb of the command line is a function here. They load on first use, so that importing
the package does not import TensorFlow.
"""

from typing import TYPE_CHECKING

from official_ext.common import environment, lazy

if TYPE_CHECKING:
    from official_ext.api.check import check as check
    from official_ext.api.evaluate import evaluate as evaluate
    from official_ext.api.experiments import list_experiments as list_experiments
    from official_ext.api.experiments import list_recipes as list_recipes
    from official_ext.api.experiments import load_config as load_config
    from official_ext.api.export import export as export
    from official_ext.api.predict import load_model as load_model
    from official_ext.api.predict import predict as predict
    from official_ext.api.report import report as report
    from official_ext.api.train import train as train
    from official_ext.api.tune import tune as tune
    from official_ext.common.errors import UserError as UserError

__version__ = "0.1.0"

environment.set_tensorflow_defaults()

_HOMES = {
    "UserError": "common.errors",
    "list_experiments": "api.experiments",
    "list_recipes": "api.experiments",
    "load_config": "api.experiments",
    "check": "api.check",
    "train": "api.train",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "load_model": "api.predict",
    "predict": "api.predict",
    "tune": "api.tune",
    "report": "api.report",
}
__all__ = sorted(_HOMES)


__getattr__ = lazy.attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
