"""The names of Relay's `tvm.contrib.graph_executor`."""

from .runtime.graph_executor import GraphModule, create

__all__ = ["GraphModule", "create"]
