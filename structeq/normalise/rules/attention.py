"""The fused kernel behind `scaled_dot_product_attention`. A row that is masked entirely gives zeros."""

from __future__ import annotations

import math

from structeq.normalise.rules.layout import above_diagonal
from structeq.normalise.rules.reductions import exponentials, is_fully_masked
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value


def _for_each_query_head(x: Value, query: Value) -> Value:
    batch, heads, *rest = x.shape
    return (
        x.widened()
        .unsqueeze(2)
        .expand([batch, heads, query.shape[1] // heads, *rest])
        .reshape([batch, query.shape[1], *rest])
    )


def _scores(c: Context, query: Value, key: Value, causal: bool, mask: Value | None, scale: float) -> Value:
    scores = (query.widened() @ _for_each_query_head(key, query).transpose()) * scale
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = (above_diagonal(c.builder, *scores.shape[-2:]) > 0).where(-math.inf, scores)
    return scores


def _scale(query: Value, scale: float | None, dropout: float) -> float:
    if dropout or not query.numel:
        raise NoRule
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    c: Context,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    scores = _scores(c, query, key, causal, attn_mask, _scale(query, scale, dropout))
    terms, total, shift = exponentials(scores, [-1])
    if attn_mask is not None:
        total = is_fully_masked(scores, [-1]).where(1, total)
    return (terms / total) @ _for_each_query_head(value, query), total.apply("log") + shift


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    c: Context,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    logsumexp: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    scale, grad = _scale(query, scale, dropout), grad.widened()
    weights = (_scores(c, query, key, causal, attn_mask, scale) - logsumexp.unsqueeze(-1)).apply("exp")
    grad_weights = grad @ _for_each_query_head(value, query).transpose()
    grad_scores = weights * (grad_weights - (grad * output).sum([-1])) * scale

    def shared(per_query_head: Value) -> Value:
        return per_query_head.unflatten(1, [key.shape[1], query.shape[1] // key.shape[1]]).sum([2])

    return (
        grad_scores @ _for_each_query_head(key, query),
        shared(grad_scores.transpose() @ query.widened()),
        shared(weights.transpose() @ grad),
    )
