"""The calls that torch can make on the CPU and not on a CUDA device, so that capture alone would let them pass."""

from __future__ import annotations

import operator

import torch

from structeq.ir.graph import Node, op_names

NOT_FOR_INTEGERS = op_names("""
    mm bmm addmm addbmm baddbmm mv addmv dot vdot convolution avg_pool2d avg_pool3d max_pool2d_with_indices
    max_pool3d_with_indices upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
NOT_FOR_HALVES = op_names("igamma igammac angle histc")


def lacks_a_cuda_kernel(node: Node) -> bool:
    if node.name not in NOT_FOR_INTEGERS | NOT_FOR_HALVES or node.site.in_kernel or node.op is operator.getitem:
        return False
    dtype = node.inputs[0].meta.dtype
    if node.name in NOT_FOR_HALVES:
        return dtype in (torch.float16, torch.bfloat16)
    return not (dtype.is_floating_point or dtype.is_complex)
