"""How production's parameters and buffers pair with the reference's."""

from structeq.tracing.pairing.rule import pair_state

__all__ = ["pair_state"]
