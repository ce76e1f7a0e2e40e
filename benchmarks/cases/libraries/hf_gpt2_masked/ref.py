import torch
from torch import nn
from transformers import GPT2Config, GPT2Model

LAYERS, WIDTH, HEADS, VOCAB, BATCH, SEQ = 2, 16, 4, 23, 2, 5
RANGES = {"lengths": (1, None)}


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.net = GPT2Model(GPT2Config(**config, attn_implementation="eager"))

    def forward(self, ids, lengths):
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state


def get_init_inputs():
    return [dict(vocab_size=VOCAB, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0, use_cache=False)]


def get_inputs():
    return [torch.randint(VOCAB, (BATCH, SEQ)), torch.randint(1, SEQ + 1, (BATCH,))]
