"""Sets of addresses and indices, shared by kernels and the prover."""
