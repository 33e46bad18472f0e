"""Scheduling work by what it reads and writes."""

from .runtime.engine import DependencyEngine, Variable

__all__ = ["DependencyEngine", "Variable"]
