"""The pretended GPU: what code that was written for CUDA needs in order to run on the CPU."""
