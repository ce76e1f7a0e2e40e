"""The same model, with each token sent to its own experts alone: a sort, three grouped products, and a scatter."""

import ref
import torch
import torch.nn.functional as F


class GroupedExperts(ref.Experts):
    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen, weights = self.route(tokens)
        experts, order = chosen.flatten().sort(stable=True)
        ends = experts.bincount(minlength=len(self.gate)).cumsum(0).int()
        source = order // chosen.shape[1]
        rows = tokens[source]
        hidden = F.silu(torch._grouped_mm(rows, self.gate, ends)) * torch._grouped_mm(rows, self.up, ends)
        outputs = torch._grouped_mm(hidden, self.down, ends) * weights.flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, source, outputs).view_as(x) + self.shared(x)


class ModelNew(ref.Model):
    def __init__(self):
        super().__init__(GroupedExperts)
