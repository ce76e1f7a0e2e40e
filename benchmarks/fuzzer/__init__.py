"""Random programs on long axes, each paired with a generated rewrite that keeps its values, and with a small mutation.

`references.py` builds a graph of `nodes.py`, `rewrites/` transforms it, `slips.py` mutates the result, and
`printing.py` turns all three into source. Eager execution judges the rewrite and the verdicts. structeq's own check of
its proofs on a sample is off, so that it hides nothing.
"""
