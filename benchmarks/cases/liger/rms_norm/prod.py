from liger_kernel.ops.rms_norm import LigerRMSNormFunction


def forward(x, weight):
    return LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama")
