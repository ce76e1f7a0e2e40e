"""Taking flat buffers and shards out of a raw graph, so that FSDP and ZeRO are proved as plain data parallelism is.

A tensor that was only packed, cut and joined is a list of runs of other tensors' elements. An elementwise op on runs is
the same runs of the op on the whole tensors, which all ranks then share. Runs that meet again are merged.
"""

from structeq.normalise.unpacking.rewriting import packs_tensors, unpacked

__all__ = ["packs_tensors", "unpacked"]
