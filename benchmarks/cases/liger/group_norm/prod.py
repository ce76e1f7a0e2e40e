from liger_kernel.transformers.functional import liger_group_norm


def forward(x, weight, bias):
    return liger_group_norm(x, weight, bias, x.shape[1], x.shape[1] // 3, 1e-5)
