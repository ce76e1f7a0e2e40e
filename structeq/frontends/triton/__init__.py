"""A front end of tracing: a Triton kernel's IR is run on symbolic tensors, for all programs of its grid at once.

Every value has three leading axes for the grid, and then the axes of its block. An axis of size 1 broadcasts.
"""
