"""Contracts on calls: annotations and spaces compile to rules, whose verdicts are remembered."""

from obsbuf._checked.decorator import shape_checked
from obsbuf._checked.devices import On
from obsbuf._checked.wrappers import CheckedEnv

__all__ = ["CheckedEnv", "On", "shape_checked"]
