"""The ops whose meaning is taken from torch's own decompositions.

This is an allow-list, because some decompositions disagree with their kernels. The tests run each op on it against
real execution, at its kinks and on NaN too. These are left out:

| op | its decomposition |
| --- | --- |
| `multilabel_margin_loss_forward` | gives other values for a row of labels that ends in -1 |
| `multi_margin_loss` | passes on a NaN that the kernel skips |
| `upsample_bilinear2d`, and the like | multiplies an infinity by 0 where the kernel only copies |
| `grid_sampler_2d` | gives other values where the grid is NaN |
| `logspace`, `linspace` of tensors, `_upsample_nearest_exact2d` | truncates floats, and depends on how they round |
| `adaptive_max_pool2d` | gives the index of the first NaN, and the kernel that of the last |
| `max_unpool2d` | checks an index against the whole batch, and not against its own plane |
| `_addmm_activation` | picks its GELU by the device |
| `_fused_rms_norm_backward`, `addmm.dtype`, `baddbmm.dtype` | has no kernel on the CPU to be tested against |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from structeq.normalise.rules.registry import overloads
from structeq.runtime import private

BORROWED = frozenset(
    overloads("""
    gelu gelu_backward silu silu_backward mish mish_backward glu glu_backward softplus softplus_backward
    elu elu_backward celu leaky_relu leaky_relu_backward threshold threshold_backward _prelu_kernel
    _prelu_kernel_backward hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardshrink softshrink sigmoid_backward tanh_backward log_sigmoid_backward logit logit_backward
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    soft_margin_loss soft_margin_loss_backward xlogy.Tensor special_xlog1py
    native_dropout_backward pixel_shuffle pixel_unshuffle trace linalg_cross addr diag_embed
    xlogy.Scalar_Other xlogy.Scalar_Self special_xlog1py.other_scalar special_xlog1py.self_scalar special_entr
    special_log_ndtr mvlgamma sinc deg2rad rad2deg frac round.decimals ldexp.Tensor heaviside nan_to_num
    copysign.Tensor copysign.Scalar
    nansum aminmax count_nonzero count_nonzero.dim_IntList dist renorm
    norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype _weight_norm_interface
    block_diag rot90 channel_shuffle narrow_copy squeeze_copy squeeze_copy.dim squeeze_copy.dims _chunk_cat
    take _unsafe_masked_index _unsafe_masked_index_put_accumulate bucketize.Tensor bucketize.Scalar
    hann_window hann_window.periodic tril_indices triu_indices affine_grid_generator
    """)
)


def decomposition_for(op: private.Op) -> Callable[..., Any] | None:
    return private.torch_decomposition(op) if op in BORROWED else None
