from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy


def forward(hidden, weight, labels):
    return liger_fused_linear_cross_entropy(hidden, weight, labels, reduction="mean")
