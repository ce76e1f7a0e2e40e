from liger_kernel.ops.layer_norm import LigerLayerNormFunction


def forward(x, weight, bias):
    return LigerLayerNormFunction.apply(x, weight, bias, 1e-5)
