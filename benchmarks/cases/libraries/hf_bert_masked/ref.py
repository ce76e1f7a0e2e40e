import torch
from torch import nn
from transformers import BertConfig, BertModel

LAYERS, WIDTH, HEADS, VOCAB, BATCH, SEQ = 2, 16, 4, 23, 2, 5
RANGES = {"lengths": (1, None)}


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.net = BertModel(BertConfig(**config, attn_implementation="eager"))

    def forward(self, ids, lengths):
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state


def get_init_inputs():
    return [dict(vocab_size=VOCAB, hidden_size=WIDTH, num_hidden_layers=LAYERS, num_attention_heads=HEADS, intermediate_size=2 * WIDTH, attention_probs_dropout_prob=0.0)]


def get_inputs():
    return [torch.randint(VOCAB, (BATCH, SEQ)), torch.randint(1, SEQ + 1, (BATCH,))]
