"""The memory that collectives are still using, which a rank may not touch until it has waited."""

from __future__ import annotations

from dataclasses import dataclass

from structeq.errors import Fault
from structeq.gpu.streams import Work
from structeq.index.strided import are_disjoint
from structeq.runtime.source import Site
from structeq.tracing.memory import Memory, Window, box_of


@dataclass(eq=False)
class Claim:
    """On some memory, by an operation that is still running."""

    window: Window
    owner: str
    site: Site
    is_for_writing: bool
    on_a_stream: Work | None = None  # which has waited for it, and for which others must wait

    def forbids(self, window: Window, writes: bool) -> bool:
        if self.on_a_stream and self.on_a_stream.is_waited_for:
            return False
        return (writes or self.is_for_writing) and not are_disjoint(box_of(window.meta), box_of(self.window.meta))


class Claims:
    def __init__(self) -> None:
        self._by_memory: dict[Memory, list[Claim]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_memory)

    def on(self, memory: Memory) -> list[Claim]:
        return self._by_memory.get(memory, [])

    def add(self, claims: list[Claim]) -> None:
        for claim in claims:
            self._by_memory.setdefault(claim.window.memory, []).append(claim)

    def release(self, claims: list[Claim]) -> None:
        for claim in claims:
            if others := [other for other in self._by_memory.pop(claim.window.memory, []) if other is not claim]:
                self._by_memory[claim.window.memory] = others

    def clear(self) -> None:
        self._by_memory.clear()

    def fault_in_using(self, window: Window, writes: bool, site: Site) -> Fault | None:
        claim = next((claim for claim in self.on(window.memory) if claim.forbids(window, writes)), None)
        if claim is None:
            return None
        if site.frame is None:
            return Fault(f"rank {claim.site.rank} returns a buffer without waiting for {claim.owner}", claim.site)
        use = "writes to" if writes else "reads"
        return Fault(f"rank {claim.site.rank} {use} a buffer before waiting for {claim.owner}", site)
