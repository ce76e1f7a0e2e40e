import torch
import torch.nn.functional as F
from torch import nn

TOKENS, WIDTH, CLASSES = 6, 8, 5


class Model(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.norm = nn.LayerNorm(width, device="cuda")
        self.head = nn.Linear(width, classes, bias=False).cuda()

    def forward(self, x, labels):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            logits = self.head(F.gelu(self.norm(x)))
            return F.cross_entropy(logits, labels), logits.softmax(-1).detach()


def get_init_inputs():
    return [WIDTH, CLASSES]


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, device="cuda", requires_grad=True), torch.randint(CLASSES, (TOKENS,)).cuda()]
