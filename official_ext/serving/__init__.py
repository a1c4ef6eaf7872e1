"""Exports, their checks, and predictions. Nothing here knows a task by name.

This is the API for an export format of your own. Only `Graph` and `ExportCheckError` import TensorFlow.
"""

from typing import TYPE_CHECKING

from official_ext.common import lazy
from official_ext.common.settings import setting
from official_ext.serving import shipped_formats as shipped_formats  # Importing it registers them.
from official_ext.serving.formats import INPUT, ExportFormat, Runtime, register_export_format

if TYPE_CHECKING:
    from official_ext.serving.checking import ExportCheckError
    from official_ext.serving.graph import Graph

__getattr__ = lazy.attributes(__name__, {"ExportCheckError": "serving.checking", "Graph": "serving.graph"})
__all__ = ["INPUT", "ExportCheckError", "ExportFormat", "Graph", "Runtime", "register_export_format", "setting"]
