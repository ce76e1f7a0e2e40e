import torch
import torch.nn.functional as F
from torch import nn


class Head(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h @ weight.T

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, d_logits):
        h, weight = ctx.saved_tensors
        return d_logits @ weight, d_logits.T @ h


class ModelNew(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes, bias=False)
        self.side = torch.cuda.Stream()
        self.to("cuda")

    def forward(self, x, labels):
        assert x.is_cuda and labels.device.type == "cuda"
        with torch.autocast("cuda", dtype=torch.bfloat16):
            logits = Head.apply(F.gelu(self.norm(x)), self.head.weight)
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side):
                probabilities = logits.detach().softmax(-1)
            torch.cuda.current_stream().wait_stream(self.side)
            return F.nll_loss(logits.log_softmax(-1), labels), probabilities
