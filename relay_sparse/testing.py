"""Conformance with LiteRT, for users' tests and CI. Needs the `check` extra."""

from .tools.conformance.checking import assert_matches_litert, check
from .tools.conformance.compare import Comparison
from .tools.conformance.report import Divergence, ModelResult, Report

__all__ = ["Comparison", "Divergence", "ModelResult", "Report", "assert_matches_litert", "check"]
