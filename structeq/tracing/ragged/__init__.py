"""Tensors whose shapes depend on data.

Such an axis keeps a static bound, and a stretch of it is live. The program and autograd see its size as a `SymInt`. The
graph has ordinary ops on the whole bound, and masks wherever a dead element could reach a live one.
"""
