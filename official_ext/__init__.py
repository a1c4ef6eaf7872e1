"""Config-driven vision experiments on TensorFlow Model Garden.

Each verb of the command line is a function here. They load on first use, so that importing
the package does not import TensorFlow.
"""

import importlib
from typing import Any

from official_ext.common import environment

__version__ = "0.1.0"

environment.set_tensorflow_defaults()

_HOMES = {
    "UserError": "common.errors",
    "list_experiments": "api.experiments",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
