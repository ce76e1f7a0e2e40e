"""transformers' Qwen3-MoE, as it is configured by default, at toy sizes that `--set` can raise."""

import torch
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 2, 16, 4, 2, 8
EXPERTS, TOP_K, EXPERT_DIM, VOCAB = 4, 2, 12, 23
BATCH, SEQ = 2, 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        config = Qwen3MoeConfig(
            num_hidden_layers=LAYERS,
            hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            num_experts=EXPERTS,
            num_experts_per_tok=TOP_K,
            moe_intermediate_size=EXPERT_DIM,
            vocab_size=VOCAB,
            norm_topk_prob=True,
        )
        self.lm = Qwen3MoeForCausalLM(config)

    def forward(self, input_ids, labels):
        return self.lm(input_ids=input_ids, labels=labels, use_cache=False).loss


def get_inputs():
    input_ids = torch.randint(VOCAB, (BATCH, SEQ))
    labels = input_ids.clone()
    labels[:, :2] = -100
    return [input_ids, labels]
