"""Helion's kernels on the pretended GPU. Each call runs the Triton that Helion generates for it.

Helion is optional, and nothing here imports it unless the program has.
"""
