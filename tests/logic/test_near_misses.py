"""Pairs that are nearly equal must not be proved, and pairs that only round differently must not be refuted."""

import inspect
import math
from math import inf

import pytest
import torch
import torch.nn.functional as F

import structeq
from tests.logic.long_axes import LONG, is_proved

# The name of a program's argument says what it is given, for axes of length n.
EXAMPLES = {
    "x": lambda n: torch.randn(n, n),
    "y": lambda n: torch.randn(n, n),
    "gx": lambda n: torch.randn(n, n, requires_grad=True),
    "z": lambda n: torch.randn(n, dtype=torch.complex64),
    "bias": lambda n: torch.full((n, n), -inf).triu(1),
    "mask": lambda n: torch.ones(n, n, dtype=torch.bool).triu(1),
    "i": lambda n: torch.arange(n).roll(1),
    "j": lambda n: torch.arange(1, n + 1).clamp(max=n - 1),
    "u": lambda n: torch.tensor([7, 3, 9], dtype=torch.uint8).repeat(n)[:n],
    "v": lambda n: torch.tensor([1, 2, 4], dtype=torch.uint8).repeat(n)[:n],
}
TABLES = {
    (n, k): (torch.arange(n * n) * float(k)).index_fill(0, torch.tensor(n * n - 1), math.nan).view(n, n)
    for n in (3, LONG)
    for k in (1, 5)
}


def examples_for(program, length):
    torch.manual_seed(0)
    return [EXAMPLES[name](length) for name in inspect.signature(program).parameters]


def compare(reference, production, **options):
    return structeq.compare(reference, production, examples_for(reference, 3), **options)


def is_proved_on_long_axes(reference, production, **options):
    return is_proved(reference, production, examples_for(reference, LONG), **options)


def shifted_logsumexp(x):
    top = x.amax(1)
    return top + (x - top[:, None]).exp().sum(1).log()


# Each pair differs on some input for which the reference runs and gives no NaN.
UNEQUAL = {
    # Poles: the reference is infinite there, or finite through an infinity, but not NaN.
    "logsumexp_of_infinite_row": (lambda bias: bias.logsumexp(1), lambda bias: shifted_logsumexp(bias)),
    "masked_row_zeroed": (
        lambda bias: bias.logsumexp(1).masked_fill(bias.logsumexp(1) == -inf, 0),
        lambda bias: bias.logsumexp(1),
    ),
    "finite_beyond_a_pole": (lambda x: (-1 / (x * x)).exp(), lambda x: (-x / (x * x * x)).exp()),
    "infinite_call": (lambda x: x.slogdet()[1].isinf(), lambda x: torch.zeros((), dtype=torch.bool)),
    "pole_becomes_nan": (lambda x: 1 / x, lambda x: x / (x * x)),
    "finite_through_a_pole": (lambda x: 1 / (1 + 1 / x), lambda x: x * x / (x * x + x)),
    "clamped_log_of_zero": (lambda x: x.log().clamp(min=-100), lambda x: (2 * x.log() - x.log()).clamp(min=-100)),
    "masked_infinite_rsqrt": (lambda x: x.rsqrt().masked_fill(x.rsqrt() == inf, 0), lambda x: x.rsqrt()),
    "isinf_of_log": (lambda x: x.log().isinf(), lambda x: torch.zeros_like(x, dtype=torch.bool)),
    "isfinite_guard": (lambda x, y: torch.where((x / y).abs() < inf, x / y, 0), lambda x, y: x / y),
    "logsumexp_of_masked_row": (
        lambda x, mask: x.masked_fill(mask, -inf).logsumexp(1),
        lambda x, mask: shifted_logsumexp(x.masked_fill(mask, -inf)),
    ),
    "softplus_under_a_function_that_still_rises": (
        lambda x: F.softplus(x).asinh(),
        lambda x: x.exp().log1p().asinh(),
    ),
    "pole_of_an_op_with_no_rule": (lambda x: x.lgamma(), lambda x: 2 * x.lgamma() - x.lgamma()),
    "xlogy_at_zero": (lambda x, y: torch.xlogy(x, y), lambda x, y: x * y.log()),
    "normalise_zero_row": (lambda x: F.normalize(x, dim=1), lambda x: x / x.norm(dim=1, keepdim=True)),
    # Infinities and NaN.
    "nan_below_infinity": (lambda x: x == x, lambda x: x.sqrt() < inf),
    "finite_check_added": (lambda x: x + 0, lambda x: torch.where(x.log() > -inf, x, 0)),
    "nan_in_maximum": (lambda x: x + 0, lambda x: torch.maximum(x, x.sqrt() - inf)),
    "nan_under_exp": (lambda x: x * 0, lambda x: (x.sqrt() - inf).exp()),
    "nan_into_argmax": (lambda x: x.argmax(1), lambda x: (x.sqrt() ** 2).argmax(1)),
    "nan_hidden_by_row": (lambda x: x.sqrt().argmax(1) + x.abs(), lambda x: x.sqrt().argmax(1) + x.sqrt() ** 2),
    "nan_in_slice": (lambda x: x.sqrt()[0] + x, lambda x: x.sqrt()[0] + x.sqrt() ** 2),
    "call_cancelled": (
        lambda x: (x.slogdet()[1], x + 0),
        lambda x: (x.slogdet()[1], x + x.slogdet()[1] - x.slogdet()[1]),
    ),
    "mask_by_product": (lambda x, mask: x.masked_fill(mask, -inf), lambda x, mask: x + mask * -inf),
    "large_for_infinite": (
        lambda x, mask: x.masked_fill(mask, -inf).softmax(1),
        lambda x, mask: x.masked_fill(mask, -1e4).softmax(1),
    ),
    "infinite_bias_cancelled": (lambda x, bias: x + 0, lambda x, bias: x + bias - bias),
    "infinite_bias_times_zero": (lambda x, bias: (x + bias).exp(), lambda x, bias: (x + bias).exp() * (1 + 0 * bias)),
    "entropy_of_masked_softmax": (
        lambda x, bias: torch.special.entr((x + bias).softmax(1)),
        lambda x, bias: -(x + bias).softmax(1) * (x + bias).log_softmax(1),
    ),
    "lerp_of_infinity": (lambda x, bias: (x + bias) / 2, lambda x, bias: bias + (x - bias) / 2),
    "negated_comparison_of_nan": (lambda x: x.log() >= 0, lambda x: ~(x.log() < 0)),
    "nan_compares_false": (lambda x: x.sqrt() >= 0, lambda x: x == x),
    "sign_of_nan": (lambda x: x.sqrt().sign(), lambda x: x.abs().sign()),
    "fmax_is_not_maximum": (lambda x, y: torch.fmax(x.sqrt(), y), lambda x, y: torch.maximum(x.sqrt(), y)),
    "nan_to_num_dropped": (lambda x, y: (x / y).nan_to_num(), lambda x, y: x / y),
    "nansum_dropped": (lambda x: x.log().nansum(), lambda x: x.log().sum()),
    "call_masked_by_product": (lambda x, mask: torch.where(mask, x.logdet(), 0), lambda x, mask: mask * x.logdet()),
    "isnan_of_call": (lambda x: torch.where(x.logdet().isnan(), 0, x.logdet()), lambda x: x.logdet()),
    "function_masked_by_product": (lambda x, mask: torch.where(mask, x.acos(), 0), lambda x, mask: mask * x.acos()),
    "negative_zero_literal": (lambda x: x.copysign(0.0), lambda x: x.copysign(-0.0)),
    # Guarded divisions.
    "cancelled_divisor": (lambda x, y: x + 0, lambda x, y: x * y / y),
    "guard_by_product": (lambda x, y: torch.where(y != 0, x / y, 0), lambda x, y: (y != 0) * x / y),
    "guarded_inverse_times_divisor": (lambda x, y: torch.where(y != 0, x / y, 0) * y, lambda x, y: x + 0),
    "guarded_sum_inverse": (
        lambda x, y: torch.where(x + y != 0, 1 / (x + y), 0) * (x + y),
        lambda x, y: torch.ones_like(x),
    ),
    "guarded_share": (
        lambda x, y: torch.where(x + y != 0, x / (x + y), 0),
        lambda x, y: 1 - torch.where(x + y != 0, y / (x + y), 0),
    ),
    "guarded_row_shares": (
        lambda x: torch.where(x.sum(1, True) != 0, x / x.sum(1, True), 0).sum(),
        lambda x: x.new_full((), len(x)),
    ),
    "guarded_squares": (
        lambda x, y: torch.where(x * x + y * y > 0, x * x / (x * x + y * y), 0),
        lambda x, y: 1 - torch.where(x * x + y * y > 0, y * y / (x * x + y * y), 0),
    ),
    "guard_on_other_element": (lambda x: torch.where(x != 0, x / x, 1), lambda x: torch.where(x.t() != 0, x / x, 1)),
    "divisor_known_on_one_row": (lambda x, y: (x[0] / y[0], x + 0), lambda x, y: (x[0] / y[0], x * y / y)),
    "empty_mask_mean": (
        lambda x, mask: (x * mask).sum() / mask.sum().clamp(min=1),
        lambda x, mask: (x * mask).sum() / mask.sum(),
    ),
    "guard_after_the_division": (
        lambda gx, y: gx / torch.where(y != 0, y, 1) * (y != 0),
        lambda gx, y: torch.where(y != 0, gx / y, 0),
    ),
    "integer_division_in_idle_branch": (
        lambda i, j: torch.where(j != 0, i // j.masked_fill(j == 0, 1), 0),
        lambda i, j: torch.where(j != 0, i // j, 0),
    ),
    # Roots, powers and logarithms of negative numbers.
    "root_of_square": (lambda x: (x * x).sqrt(), lambda x: x + 0),
    "square_of_root": (lambda x: x.abs(), lambda x: x.sqrt() ** 2),
    "root_of_product": (lambda x, y: (x * y).sqrt(), lambda x, y: x.sqrt() * y.sqrt()),
    "root_of_product_with_zero": (lambda x, y: (x * y.relu()).sqrt(), lambda x, y: x.sqrt() * y.relu().sqrt()),
    "root_of_inverse_square": (lambda x, y: (1 / (x + y) ** 2).sqrt(), lambda x, y: 1 / (x + y)),
    "root_of_sixth_power": (lambda x: (x**6) ** 0.5, lambda x: x**3),
    "log_of_square": (lambda x: (x * x).log(), lambda x: 2 * x.log()),
    "log_of_quotient": (lambda x, y: (x / y).log(), lambda x, y: x.log() - y.log()),
    "exp_of_half_log": (lambda x: (0.5 * (x * x).log()).exp(), lambda x: x + 0),
    "power_by_exp": (lambda x, y: x**y, lambda x, y: (y * x.log()).exp()),
    "root_of_one_minus_cos": (lambda x: (1 - x.cos() ** 2).sqrt(), lambda x: x.sin()),
    "signed_roots": (lambda x: torch.where(x > 0, x.sqrt(), (-x).sqrt()) ** 2, lambda x: x + 0),
    "root_known_in_a_branch": (lambda x: torch.where(x > 0, x.sqrt() ** 2, x), lambda x: x.abs()),
    # Integers, booleans and casts.
    "average_wraps": (lambda u, v: (u + v) // 2, lambda u, v: ((u.int() + v) // 2).byte()),
    "difference_wraps": (lambda u, v: u > v, lambda u, v: u - v > 0),
    "negation_wraps": (lambda u: (-u).long(), lambda u: -u.long()),
    "abs_wraps": (lambda u: u.char().abs() >= 0, lambda u: u == u),
    "scalar_wraps": (lambda u: u > 300, lambda u: u.long() > 300),
    "narrow_sum": (lambda u: u.sum(), lambda u: u.sum(dtype=torch.uint8).long()),
    "narrow_round_trip": (lambda i: i + 0, lambda i: i.int().long()),
    "boolean_sum": (lambda mask: (mask + mask.t()).float(), lambda mask: mask.float() + mask.t().float()),
    "floor_or_trunc_division": (lambda i: i // 2, lambda i: torch.div(i, 2, rounding_mode="trunc")),
    "remainder_or_fmod": (lambda i: i % 3, lambda i: i.fmod(3)),
    "cast_truncates": (lambda x: x.long(), lambda x: x.floor().long()),
    "round_half_even": (lambda x: x.round(), lambda x: (x + 0.5).floor()),
    "round_shifted": (lambda x: (x + 1).round(), lambda x: x.round() + 1),
    "floor_is_not_odd": (lambda x: (-x).floor(), lambda x: -x.floor()),
    "float8_round_trip": (lambda x: x + 0, lambda x: x.to(torch.float8_e4m3fn).float()),
    "float8_scaled": (lambda x: (3 * x).to(torch.float8_e5m2).float(), lambda x: 3 * x.to(torch.float8_e5m2).float()),
    "bool_of_fraction": (lambda x: x.bool(), lambda x: x.long().bool()),
    "bits_of_other_format": (lambda x: x.half().view(torch.int16), lambda x: x.bfloat16().view(torch.int16)),
    "strict_integer_bound": (lambda i: i / 2 > 0, lambda i: i / 2 >= 1),
    "conjugate_dropped": (lambda z: z * z.conj(), lambda z: z * z),
    "conjugate_imaginary_part": (lambda z: z.conj().imag + 0, lambda z: z.imag + 0),
    # Kinks and ties.
    "bound_that_rounds": (lambda x: torch.where(x.clamp(0, 49) / 49 < 1, x, 0), lambda x: x + 0),
    "divisor_that_rounds": (lambda x: x + 0, lambda x: x * (d := 1 - x.clamp(0, 49) / 49) / d),
    "index_before_its_guard": (
        lambda x, i: x[i] if ((i >= 0) & (i < len(i))).all() else x + 0,
        lambda x, i: (x[i], x + 0)[0 if ((i >= 0) & (i < len(i))).all() else 1],
    ),
    "one_hot_checks_labels": (lambda i: (i[:, None] == torch.arange(len(i))).long(), lambda i: F.one_hot(i, len(i))),
    "bce_checks_targets": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, y),
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), y),
    ),
    "cholesky_checks": (lambda x: torch.linalg.cholesky_ex(x)[0], lambda x: torch.linalg.cholesky(x)),
    "unused_take": (lambda x, i: x + 0, lambda x, i: (x.take(i), x + 0)[1]),
    "nan_in_a_table_is_not_below": (
        lambda x: (x + TABLES[len(x), 1] > 1).float(),
        lambda x: 1 - (x + TABLES[len(x), 1] <= 1).float(),
    ),
    "one_nan_in_a_table": (lambda x: x > TABLES[len(x), 1], lambda x: x > TABLES[len(x), 5]),
    "item_is_a_bool": (lambda x: x + 0, lambda x: x * 2 if (x > 5).any().item() is True else x + 0),
    "item_is_a_float": (lambda x: x + 0, lambda x: x * 2 if isinstance(x.sum().item(), float) else x + 0),
    "formatted_item": (lambda x: f"{x.sum().item():.2f}", lambda x: f"{x.mean().item():.2f}"),
    "branch_on_empty": (lambda x: x + 0, lambda x: x * 2 if torch.empty(3).sum() > 0 else x + 0),
    "rare_branch_on_empty": (lambda x: x + 0, lambda x: x * 2 if torch.empty(3).sum() > 50 else x + 0),
    "prims_var": (lambda x: x.var(1), lambda x: torch.ops.prims.var(x, [1], 0)),
    "prims_fmod": (lambda x, y: x % y, lambda x, y: torch.ops.prims.fmod(x, y)),
    "prims_remainder": (lambda x, y: x.fmod(y), lambda x, y: torch.ops.prims.remainder(x, y)),
    "product_that_is_skipped": (lambda x, y: torch.addmm(x, y.sqrt(), y, alpha=0) + y.abs(), lambda x, y: x + y),
    "draw_with_gaps": (lambda x: torch.randn(4, 8), lambda x: torch.empty(4, 16)[:, :8].normal_()),
    "draw_into_out": (lambda x: torch.rand(4, 8), lambda x: torch.rand(4, 8, out=torch.empty(8, 4).t())),
    "seeded_again": (lambda x: torch.rand(3), lambda x: (torch.manual_seed(torch.initial_seed()), torch.rand(3))[1]),
    "draws_as_needed": (lambda x: (torch.poisson(x.abs()), x)[1], lambda x: (torch.poisson(x.abs() + 5), x)[1]),
    "stored_constant": (lambda x: x * torch.tensor(0.29 * 100).long(), lambda x: x * 28),
    "lerp_to_infinity": (lambda x, bias: x + (bias - x) * 0.7, lambda x, bias: torch.lerp(x, bias, 0.7)),
    "relu_or_closed_step": (lambda gx: gx.relu(), lambda gx: gx * (gx >= 0)),
    "abs_or_where": (lambda gx: gx.abs(), lambda gx: torch.where(gx >= 0, gx, -gx)),
    "maximum_or_where": (lambda gx, y: torch.maximum(gx, y), lambda gx, y: torch.where(gx > y, gx, y)),
    "amax_or_max": (lambda gx: gx.amax(1), lambda gx: gx.max(1).values),
    "last_argmax": (lambda x: x.argmax(1), lambda x: len(x) - 1 - x.flip(1).argmax(1)),
    "reversed_stable_sort": (
        lambda x: x.argsort(dim=1, descending=True, stable=True),
        lambda x: x.argsort(dim=1, stable=True).flip(1),
    ),
    "one_maximum_per_row": (lambda x: (x == x.amax(1, True)).sum(1), lambda x: torch.ones(len(x), dtype=torch.long)),
    "crossed_clamps": (lambda x, y: x.clamp(min=y).clamp(max=1), lambda x, y: x.clamp(max=1).clamp(min=y)),
    "max_of_scaled": (lambda x, y: (x * y[:, :1]).amax(1), lambda x, y: x.amax(1) * y[:, 0]),
    "max_of_sum": (lambda x, y: (x + y).amax(1), lambda x, y: x.amax(1) + y.amax(1)),
    # Constants.
    "sixth_digit": (lambda x: x * 0.797884, lambda x: x * math.sqrt(2 / math.pi)),
    "nearly_one": (lambda x: x * (1 - 1e-7), lambda x: x + 0),
    "nearly_zero": (lambda x: x + 1e-30, lambda x: x + 0),
    "large_integers": (lambda i: i + 2**40, lambda i: i + (2**40 + 1)),
    "float32_digits_in_float64": (lambda x: x.double() * 0.79788456, lambda x: x.double() * math.sqrt(2 / math.pi)),
    "nearly_a_third": (lambda x: x / 3, lambda x: x * 0.33333),
    "tiny_term_under_a_comparison": (lambda x: x.abs() + 1e-30 > 0, lambda x: x.abs() > 0),
    # Indices.
    "index_sliced_away": (lambda x, i: x[i[:2]], lambda x, i: x[i][:2]),
    "repeated_index_added_once": (
        lambda x, i: x.index_add(0, i, torch.ones_like(x)),
        lambda x, i: x.index_put((i,), x[i] + 1),
    ),
    "repeated_index_overwritten": (
        lambda x, i: torch.zeros_like(x).index_add(0, i, x),
        lambda x, i: torch.zeros_like(x).index_copy(0, i, x),
    ),
    "scatter_then_gather": (lambda x, i: torch.zeros_like(x).index_add(0, i, x)[i], lambda x, i: x + 0),
    "negative_index_clamped": (lambda x, i: x[i], lambda x, i: x[i.clamp(min=0)]),
    "negative_index_one_hot": (lambda x, i: x[i], lambda x, i: (i[:, None] == torch.arange(len(i))).float() @ x),
    "index_in_idle_branch": (
        lambda x, i: x[0][i.clamp(max=len(i) - 1)] * (i < len(i)),
        lambda x, i: torch.where(i < len(i), x[0][i], 0),
    ),
    "unused_index": (lambda x, i: x + 0, lambda x, i: (x[i], x + 0)[1]),
    "ignored_label": (lambda x, i: F.nll_loss(x, i, reduction="sum"), lambda x, i: -x.gather(1, i[:, None]).sum()),
    "ignored_label_counted": (lambda x, i: F.nll_loss(x, i), lambda x, i: F.nll_loss(x, i, reduction="sum") / len(x)),
    "composed_indices": (lambda x, i, j: x[i][j], lambda x, i, j: x[j][i]),
    "one_hot_of_unbounded": (lambda i: (i[:, None] == torch.arange(len(i))).sum(1), lambda i: torch.ones_like(i)),
    "padding_row_gradient": (lambda gx, i: F.embedding(i, gx, padding_idx=2), lambda gx, i: F.embedding(i, gx)),
    "trace_of_product": (lambda x, y: (x * y).sum(), lambda x, y: (x @ y).trace()),
    "gram_matrices": (lambda x: x @ x.t(), lambda x: x.t() @ x),
    "antisymmetric_comparison": (lambda x: x > x.t(), lambda x: ~(x.t() > x)),
    "antisymmetric_threshold": (lambda x: (x - x.t() > 1).float(), lambda x: (x.t() - x > 1).float()),
    "antisymmetric_equation": (lambda i: (i[:, None] - i == 1).float(), lambda i: (i - i[:, None] == 1).float()),
    "odd_function_of_difference": (lambda x: (x - x.t()).sin(), lambda x: (x.t() - x).sin()),
    "inverse_of_difference": (lambda x: (1 / (x - x.t()))[0, 1:], lambda x: (1 / (x.t() - x))[0, 1:]),
    "triangles_share_a_diagonal": (lambda x: x.tril() + x.triu(), lambda x: x + 0),
    "cycle_direction": (
        lambda x, y: torch.einsum("ij,jk,ki", x, y, x * y),
        lambda x, y: torch.einsum("ij,jk,ki", y, x, x * y),
    ),
    "square_of_sum": (lambda x: x.sum() ** 2, lambda x: (x.sum(0) ** 2).sum()),
    "softmax_along_other_axis": (lambda x: x.softmax(1).sum(1), lambda x: x.softmax(1).sum(0)),
    # Views, mutation and memory.
    "uninitialised_finite": (lambda x: x + 0, lambda x: torch.where(torch.empty_like(x).isinf(), 0, x)),
    "input_overwritten": (lambda x: x * 2, lambda x: x.mul_(2)),
    "write_through_a_view": (lambda x: x + 1, lambda x: (x[0].add_(1), x + 1)[1]),
    "write_to_a_copy": (lambda x: (x.view(-1).zero_(), x + 1)[1], lambda x: (x.t().reshape(-1).zero_(), x * 0 + 1)[1]),
    "strides_in_a_copying_op": (
        lambda x: torch.as_strided_copy(x.t(), (3,), (1,)),
        lambda x: torch.as_strided_copy(x.t().contiguous(), (3,), (1,)),
    ),
    "uninitialised_times_zero": (lambda x: x + 0, lambda x: x + 0 * torch.empty_like(x)),
    "uninitialised_cancelled": (lambda x: x + 0, lambda x: x + (e := torch.empty_like(x)) - e),
    "uninitialised_rows": (
        lambda x, i: torch.zeros_like(x).index_fill(0, i, 1),
        lambda x, i: torch.empty_like(x).index_fill(0, i, 1),
    ),
    "uninitialised_on_both_sides": (lambda x: x + torch.empty_like(x), lambda x: x + torch.empty_like(x)),
    "uninitialised_compared": (lambda x: x + 0, lambda x: torch.where(torch.empty_like(x) < inf, x, 0)),
    # Random draws, and ops with no rule.
    "other_bounds": (lambda x: torch.empty_like(x).uniform_(0, 1), lambda x: torch.empty_like(x).uniform_(0, 2)),
    "draw_reused": (
        lambda x: torch.rand_like(x) - torch.rand_like(x),
        lambda x: (torch.rand_like(x), torch.rand_like(x))[0] * 0,
    ),
    "draws_swapped": (
        lambda x: x * torch.rand(len(x)) + torch.rand(len(x)),
        lambda x: torch.rand(len(x)) + x * torch.rand(len(x)),
    ),
    "extra_draw": (lambda x: x + 0, lambda x: (torch.rand(3), x + 0)[1]),
    "draw_in_memory_order": (lambda x: torch.rand_like(x.t()), lambda x: torch.rand_like(x.t().contiguous())),
    "dropout_in_memory_order": (lambda x: F.dropout(x.t(), 0.5), lambda x: F.dropout(x.t().contiguous(), 0.5)),
    "call_along_other_axis": (lambda x: x.median(0).values, lambda x: x.t().median(0).values),
    "function_operands_swapped": (lambda x, y: torch.atan2(x, y), lambda x, y: torch.atan2(y, x)),
    "call_on_transpose": (lambda x: torch.linalg.matrix_exp(x), lambda x: torch.linalg.matrix_exp(x.t())),
}


# These ties hold on a whole region of inputs, so ignoring kinks does not waive them.
UNEQUAL_AWAY_FROM_KINKS = {
    "root_of_square": (lambda x: torch.where((x * x).sqrt() == x, 1.0, x), lambda x: x + 0),
    "flat_count_guard": (lambda x, mask: torch.where((x * mask).sum(1) == 0, 1.0, x.sum(1)), lambda x, mask: x.sum(1)),
    "flat_relu": (lambda x: torch.where(x.relu() == 0, 1.0, x), lambda x: x + 0),
    "flat_maxima": (lambda x: (x.floor() == x.floor().amax()).sum().float(), lambda x: torch.ones(())),
    "diagonal_tie": (lambda x: torch.where(x == x.t(), 1.0, x), lambda x: x + 0),
    "gathered_tie": (lambda x, i: torch.where(x[i] == x, 1.0, x), lambda x, i: x + 0),
    "flat_sum_is_zero": (lambda x: torch.where(x.relu().sum(1) == 0, 1.0, x.sum(1)), lambda x: x.sum(1)),
    "flat_ties": (
        lambda x: (x.relu() == x.relu().amax(1, True)).sum(1),
        lambda x: torch.ones(len(x), dtype=torch.long),
    ),
    "integer_ties": (lambda i: (i == i.amax()).sum(), lambda i: torch.ones((), dtype=torch.long)),
    "ties_of_equal_terms": (
        lambda x: ((h := x + x.sum(1, True) - x) == h.amax(1, True)).sum(1),
        lambda x: torch.ones(len(x), dtype=torch.long),
    ),
    "shared_input": (
        lambda x, y: torch.where((h := x + y.relu()) >= x, h, 1),
        lambda x, y: torch.where((h := x + y.relu()) > x, h, 1),
    ),
}

# Each of these is 0 on a whole region, so `>= 0` is not `> 0`.
DEAD_ZONES = {
    "clamp": lambda x, y: x - x.clamp(-1, 1),
    "magnitude": lambda x, y: x.abs() - x,
    "maximum": lambda x, y: torch.maximum(x, y) - x,
    "row_maximum": lambda x, y: x - x.amax(1, True),
    "floor": lambda x, y: (x + y).floor(),
    "sign": lambda x, y: x * x.sign() - x,
    "where": lambda x, y: torch.where(y > 0, x, y) - x,
    "integer_cast": lambda x, y: x * y.long(),
    "boolean_cast": lambda x, y: x - x * (y > 0).float(),
    "table": lambda x, y: x * torch.tensor([([1.0, 0, 2] * len(x))[: len(x)]] * len(x)),
    "overlapping_slices": lambda x, y: x - x[:, :1],
    "through_a_product": lambda x, y: x.relu() @ y,
    "through_a_function": lambda x, y: (x - x.clamp(-1, 1)).tanh() * y,
}

# And each of these only on a set of measure zero.
KINKS = {
    "difference": lambda x, y: x - y,
    "disjoint_slices": lambda x, y: x[:, :1] - x[:, 1:2],
    "bias": lambda x, y: x.relu() @ x + y,
    "product": lambda x, y: x @ y,
    "distance": lambda x, y: (x - y).abs() - 1,
    "norm": lambda x, y: x.norm(dim=1) - 1,
    "ratio": lambda x, y: (x.log_softmax(1) - y).exp() - 1.25,
    "leaky": lambda x, y: F.leaky_relu(x) @ y,
}


def strict_and_not(value):
    return lambda x, y: torch.where(value(x, y) >= 0, y, -y), lambda x, y: torch.where(value(x, y) > 0, y, -y)


# Equal over the reals, wherever the reference is defined.
EQUAL = {
    "topk_of_sigmoid": (
        lambda x, y: y.gather(1, x.topk(1).indices),
        lambda x, y: y.gather(1, x.sigmoid().topk(1).indices),
    ),
    "router_gates": (
        lambda gx: gx.topk(2).values.softmax(1),
        lambda gx: F.normalize(gx.softmax(1).topk(2).values, p=1, dim=1),
    ),
    "max_of_tanh_gradient": (lambda gx: gx.amax(1).tanh(), lambda gx: gx.tanh().amax(1)),
    "sigmoid_threshold": (lambda x: x.sigmoid() > 0.5, lambda x: x > 0),
    "sigmoid_saturates": (lambda x: x.sigmoid() < 1, lambda x: x == x),
    "exp_underflows": (lambda x: x.exp() > 0, lambda x: x == x),
    "log_of_saturated_sigmoid": (lambda x: F.logsigmoid(-x), lambda x: (1 - x.sigmoid()).log()),
    "log_of_softmax": (lambda gx: gx.log_softmax(1), lambda gx: gx.softmax(1).log()),
    "softmax_overflows": (lambda gx: gx.softmax(1), lambda gx: gx.exp() / gx.exp().sum(1, True)),
    "atanh_of_tanh": (lambda x: x + 0, lambda x: x.tanh().atanh()),
    "logit_of_sigmoid": (lambda gx: gx + 0, lambda gx: gx.sigmoid().logit()),
    "log_of_erfc": (lambda x: x.erfc().log(), lambda x: (1 - x.erf()).log()),
    "log1p_cancels": (lambda x: (x * x).log1p(), lambda x: (1 + x * x).log()),
    "sign_of_expm1": (lambda x: (x * x).expm1().sign(), lambda x: ((x * x).exp() - 1).sign()),
    "raw_moments": (lambda x: x.std(1, correction=0), lambda x: ((x * x).mean(1) - x.mean(1) ** 2).sqrt()),
    "expanded_distance": (lambda x, y: (x - y).abs(), lambda x, y: (x * x - 2 * x * y + y * y).sqrt()),
    "argmax_of_softmax": (lambda x: x.argmax(1), lambda x: x.softmax(1).argmax(1)),
    "argmax_of_tanh": (lambda x: x.argmax(1), lambda x: x.tanh().argmax(1)),
    "floor_of_tenth": (lambda x: (x / 10).floor(), lambda x: (x * 0.1).floor()),
    "floor_of_round_trip": (lambda x: x.floor(), lambda x: (x / 49 * 49).floor()),
    "scaled_threshold": (lambda x: x > 0.1, lambda x: x * 10 > 1),
    "threshold_in_float32": (lambda x: x > 0.1, lambda x: x > 0.10000000149011612),
    "truncated_literal": (lambda x: (x * math.sqrt(2 / math.pi)).sin(), lambda x: (x * 0.79788456).sin()),
    "rounding_residual": (lambda x: x * 0, lambda x: x - x.bfloat16().float()),
    "rounding_before_floor": (lambda x: x.floor(), lambda x: x.bfloat16().float().floor()),
    "integer_through_float": (lambda i: i + 0, lambda i: i.float().long()),
    "reordered_sum_is_zero": (lambda x, y: x + y - x == y, lambda x, y: x == x),
    "mean_of_centred": (lambda x: torch.zeros(3), lambda x: (x - x.mean(1, True)).sum(1).sign()),
    "large_offset": (lambda x: x + 0, lambda x: x + 1e20 - 1e20),
    "float16_overflows": (lambda x: x * x, lambda x: (x.half() * x.half()).float()),
    "float8_of_reordered": (
        lambda x: (x / 3).to(torch.float8_e5m2).float(),
        lambda x: (x * (1 / 3)).to(torch.float8_e5m2).float(),
    ),
    "sorted_values": (lambda x: x.topk(2).values, lambda x: x.sort(descending=True).values[:, :2]),
    "product_by_logs": (lambda x: x.exp().prod(), lambda x: x.sum().exp()),
    "reference_is_nan": (lambda x: x.sqrt(), lambda x: x.abs().sqrt()),
    "reference_raises": (lambda x, i: x.index_select(0, i), lambda x, i: x[i.clamp(0, 2)]),
    "wrapped_sum": (lambda u, v: u + v - v, lambda u, v: u + 0),
    "unread_memory": (lambda x, y: x @ y, lambda x, y: torch.addmm(torch.empty_like(x), x, y, beta=0)),
    "same_draws": (lambda x: x + 2 * torch.randn_like(x), lambda x: torch.randn(3, 3) * 2 + x),
    "draw_in_16_bits": (
        lambda x: torch.rand(3, dtype=torch.bfloat16).float() * x * 2,
        lambda x: (x + x) * torch.rand(3, dtype=torch.bfloat16),
    ),
    "inverse_twice": (lambda x: x @ x.t() + torch.eye(3), lambda x: (x @ x.t() + torch.eye(3)).inverse().inverse()),
    "clamp_of_saturated_tanh": (lambda gx: gx.tanh(), lambda gx: gx.tanh().clamp(-1, 1)),
}


def assert_not_proved(report):
    assert report.verdict != "equivalent"
    assert "bug in structeq" not in str(report.to_dict()), "only the last check on a sample stopped a false proof"


@pytest.mark.parametrize("name", UNEQUAL)
def test_unequal_programs_are_not_proved(name):
    assert_not_proved(compare(*UNEQUAL[name]))
    assert not is_proved_on_long_axes(*UNEQUAL[name])


@pytest.mark.parametrize("name", UNEQUAL_AWAY_FROM_KINKS)
def test_ignoring_kinks_waives_no_region(name):
    assert_not_proved(compare(*UNEQUAL_AWAY_FROM_KINKS[name], ignore_kinks=True))
    assert not is_proved_on_long_axes(*UNEQUAL_AWAY_FROM_KINKS[name], ignore_kinks=True)


@pytest.mark.parametrize("name", DEAD_ZONES)
def test_a_dead_zone_is_no_kink(name):
    assert compare(*strict_and_not(DEAD_ZONES[name]), ignore_kinks=True).verdict == "different"
    assert not is_proved_on_long_axes(*strict_and_not(DEAD_ZONES[name]), ignore_kinks=True)


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_is_waived(name):
    assert compare(*strict_and_not(KINKS[name]), ignore_kinks=True).verdict == "equivalent"
    assert is_proved_on_long_axes(*strict_and_not(KINKS[name]), ignore_kinks=True)


def test_a_waived_kink_is_not_reused_for_a_dead_zone():
    def program(test):
        return lambda x, y: [test(first, x) for first in (y + x.relu(), x + y.relu())]

    assert_not_proved(compare(program(torch.ge), program(torch.gt), ignore_kinks=True))


@pytest.mark.parametrize("name", EQUAL)
def test_equal_programs_are_not_refuted(name):
    """Without the algebra these pairs stay open, so the search for a counterexample runs on them."""
    assert compare(*EQUAL[name], level="structural").verdict != "different"
