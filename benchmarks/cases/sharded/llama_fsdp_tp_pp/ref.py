"""One step of training a transformers Llama: a scaled loss, clipping by the global norm, and AdamW."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS, DIM, HEADS, KV_HEADS, HIDDEN, VOCAB, BATCH, SEQ = 2, 16, 4, 2, 24, 20, 4, 6
LOSS_SCALE, MAX_NORM = 1024.0, 1.0
RANGES = {"targets": (0, VOCAB - 1)}
ADAMW = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def llama():
    sizes = {"hidden_size": DIM, "intermediate_size": HIDDEN, "vocab_size": VOCAB, "num_hidden_layers": LAYERS}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS))


def scaled_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) * LOSS_SCALE


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        whole = llama()
        self.model, self.lm_head = whole.model, whole.lm_head

    @torch.enable_grad()
    def forward_backward(self, tokens, targets):
        loss = scaled_loss(self.lm_head(self.model(tokens, use_cache=False).last_hidden_state), targets)
        loss.backward()
        for parameter in self.parameters():
            parameter.grad /= LOSS_SCALE
        nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM)
        torch.optim.AdamW(self.parameters(), **ADAMW).step()
        self.zero_grad()
        return loss.detach() / LOSS_SCALE, {}


def get_inputs():
    return [torch.randint(VOCAB, (BATCH, SEQ)) for _ in range(2)]
