"""Taking sorts and offsets out of a raw graph, so that each row meets its expert or its sequence where it stands.

| the program has | it becomes |
| --- | --- |
| rows that are sorted by a key, worked on, and summed or put back | that work on the rows in their own order |
| a position that is compared with a count of keys | the key at that position, compared with a value |
| a position that is compared with offsets that rise | the number of its segment, compared with theirs |
| a running count of a mask, as a slot | the place to which a stable sort moves the element |
| a grouped product, a `histc` of integers | plain ops on those |
"""

from structeq.normalise.routing.rewriting import Rerouted, rerouted
from structeq.normalise.routing.slots import assigns_slots

__all__ = ["Rerouted", "assigns_slots", "rerouted"]
