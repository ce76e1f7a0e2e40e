"""The placement that DTensor lacks. This imports no torch, so that production's file can name it anywhere."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeldByStage:
    """Only some places along this axis of the mesh have the tensor, as in a pipeline. The others give `None`."""
