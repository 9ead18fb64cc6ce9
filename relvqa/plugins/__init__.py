"""Plug-ins: a custom graph builder, model, fusion, layer or loss.

A *spec* is the string that names one: `file.py`, `file.py:Class` or `package.module.Class`.
"""

from relvqa.plugins.loading import find_class
from relvqa.plugins.specs import get_short_name, is_plugin, make_absolute

__all__ = ["find_class", "get_short_name", "is_plugin", "make_absolute"]
