"""Exports: their formats, and the check of each. Nothing here knows a task by name.

This is the API for an export format of your own. Only `ExportCheckError` imports TensorFlow.
"""

from typing import TYPE_CHECKING

from official_ext.common import lazy
from official_ext.common.settings import setting
from official_ext.serving import shipped_formats as shipped_formats  # Importing it registers them.
from official_ext.serving.formats import INPUT, ExportFormat, Graph, Runtime, register_export_format

if TYPE_CHECKING:
    from official_ext.serving.checking import ExportCheckError

__getattr__ = lazy.attributes(__name__, {"ExportCheckError": "serving.checking"})
__all__ = ["INPUT", "ExportCheckError", "ExportFormat", "Graph", "Runtime", "register_export_format", "setting"]
