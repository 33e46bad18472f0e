"""What a CPU rule knows besides its layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...layers.layer import Layer
from .machine import Machine

if TYPE_CHECKING:
    from .planar.regions import Regions


@dataclass(frozen=True)
class Site:
    """The machine, and the layer's neighbours, since changing layouts between them takes time."""

    machine: Machine
    follows_planes: bool  # whether something that the layer reads is already channel-major
    readers: Sequence[Layer]  # of its result
    regions: "Regions"
