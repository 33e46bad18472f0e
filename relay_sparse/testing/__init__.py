"""Conformance with LiteRT, for users' tests and CI. Needs the `check` extra."""

from .compare import Comparison
from .conformance import assert_matches_litert, check
from .report import Divergence, ModelResult, Report

__all__ = ["Comparison", "Divergence", "ModelResult", "Report", "assert_matches_litert", "check"]
