"""The names of Relay's `tvm.contrib.debugger.debug_executor`."""

from .runtime.profile import Report
from .tools.debug_executor import GraphModuleDebug, create

__all__ = ["GraphModuleDebug", "Report", "create"]
