"""Every public op of Liger-Kernel and flash-linear-attention, unchanged, against plain PyTorch."""
