from liger_kernel.transformers.functional import liger_cross_entropy

DONATED = ["logits"]


def forward(logits, labels):
    return liger_cross_entropy(logits, labels, label_smoothing=0.1, softcap=30.0)
