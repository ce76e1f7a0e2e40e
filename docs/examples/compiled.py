"""The reference under torch.compile. What is proved is Inductor's Triton code for a GPU, forward and backward."""

import ref
import torch

forward = torch.compile(ref.forward)
