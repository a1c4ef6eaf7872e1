"""Exports, their checks, and predictions. Nothing here knows a task by name.

This is the API for an export format of your own. Only `Graph` and `ExportCheckError` import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from official_ext.common.settings import setting
from official_ext.serving import shipped_formats as shipped_formats  # Importing it registers them.
from official_ext.serving.formats import INPUT, ExportFormat, Runtime, register_export_format

if TYPE_CHECKING:
    from official_ext.serving.checking import ExportCheckError
    from official_ext.serving.graph import Graph

_HOMES = {"ExportCheckError": "checking", "Graph": "graph"}
__all__ = ["INPUT", "ExportCheckError", "ExportFormat", "Graph", "Runtime", "register_export_format", "setting"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
