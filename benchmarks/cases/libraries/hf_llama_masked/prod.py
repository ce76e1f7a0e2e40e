import torch
from torch import nn
from transformers import LlamaConfig, LlamaModel


class ModelNew(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.net = LlamaModel(LlamaConfig(**config, attn_implementation="sdpa"))

    def forward(self, ids, lengths):
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        padding = positions >= lengths.unsqueeze(1)
        return self.net(input_ids=ids, attention_mask=~padding).last_hidden_state
