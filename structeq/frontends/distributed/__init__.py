"""A front end of tracing: every rank's program is traced in turn, and the traces are joined into one ordinary graph.

Importing this loads `torch.distributed`, so that happens only for a program with a mesh.
"""
