import torch
import torch.nn.functional as F
from torch import nn

TOKENS, WIDTH, HIDDEN = 6, 8, 12


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def get_init_inputs():
    return [WIDTH, HIDDEN]


def get_inputs():
    return [torch.randn(2, TOKENS, WIDTH, requires_grad=True)]
