"""What a CPU rule knows besides its layer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...ir.graph import Dataflow
from ...layers.layer import Layer
from .machine import Machine

if TYPE_CHECKING:
    from .planar.regions import Regions


@dataclass(frozen=True)
class Site:
    """The machine, and the layer's neighbours, since changing layouts between them takes time."""

    graph: Dataflow
    machine: Machine
    follows_planes: bool  # whether something that the layer reads is already channel-major
    readers: Sequence[Layer]  # of its result
    regions: "Regions"
    shared: dict[Hashable, Any]  # what one layer has emitted and others may use too
