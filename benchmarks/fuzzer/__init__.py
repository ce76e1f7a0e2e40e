"""Random programs, each paired with a rewrite that keeps its values and with a small mutation.

Eager execution is the judge, and structeq's own check of its proofs on a sample is off, so that it hides nothing.
"""
