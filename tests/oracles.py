"""Executing each form of a program, so that tests can hold it against eager PyTorch."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch

from structeq.index.strided import Box
from structeq.ir.primitives import PRIMITIVES
from structeq.logic.blocks import Blocks, blocks_under
from structeq.logic.domains import Domains
from structeq.logic.lemmas import Simplifier
from structeq.logic.lowering import Lowering
from structeq.logic.polynomials import Polynomials
from structeq.logic.prover import read_literals
from structeq.logic.real_ops import RealOps
from structeq.logic.second_opinion import SecondOpinion
from structeq.options import Options
from structeq.pipeline import capture_one, compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks
from structeq.report import Report
from structeq.search.axes import Axes
from structeq.search.fingerprints import aligned
from tests.normal_form_oracle import evaluate_regions


class Uninterpreted(Exception):
    """The form holds something that has no value."""


def traced(function, inputs):
    """The raw graph, and the variables in order: the input tensors, then the output gradients."""
    graph, signature = capture_one(ObjectPair(function, function, inputs, Hooks(), None), Options())
    return SimpleNamespace(graph=graph, inputs=signature.variables, cotangents=signature.cotangents)


def unchecked(reference, production, inputs):
    """`compare`, without the sample that would hide a false proof."""
    return Report(compare_pair(ObjectPair(reference, production, inputs, Hooks(), None), Options(checks_proofs=False)))


def addresses(box):
    total = np.array(box.offset)
    for size, stride in zip(box.sizes, box.strides):
        total = total[..., None] + stride * np.arange(size)
    return total


def run_normal_form(normal, names, values):
    return dict(zip(names, evaluate_regions([normal.results[name] for name in names], values)))


def run_blocks(normal, names, values):
    """Lower the results to blocks and compute every element of those."""
    regions = [normal.results[name] for name in names]
    axes = Axes(normal.nodes, lambda node: node, [(region, region) for region in regions])
    blocks = Blocks(Simplifier(Polynomials(Domains()), SecondOpinion()))
    lowering = Lowering(
        RealOps(blocks, smooths_softplus=True),
        axes,
        lambda node: node,
        read_literals(normal.nodes),
        Domains(),
        len(normal.nodes),
    )
    results = {}
    for name, region in zip(names, regions):
        flat = np.zeros(region.box.numel)
        for box, (value,) in lowering.pieces(region):
            arrays = {}
            for block in blocks_under(ref[0] for ref in value):
                arrays[block] = run_block(block, arrays, values)
            finite, minus, plus = (aligned(arrays[block], args, len(box.sizes))[0] for block, args in value)
            flat[addresses(box)] = np.where(minus, -np.inf, np.where(plus, np.inf, finite))
        results[name] = torch.from_numpy(flat)
    return results


def run_block(block, arrays, values):
    """The block's values, under a leading axis of size 1."""
    op, attr, rank = block.op, block.attr, len(block.sizes) + len(block.inner)
    if op == "row" and attr[0] == ("argmax",):
        return run_argmax(block, arrays)
    if op in ("call", "result", "row") or (op == "fn" and attr not in PRIMITIVES):
        raise Uninterpreted
    if op == "leaf":
        source, box, part, _ = attr
        if type(source) is object:
            return np.full((1, *box.sizes), np.nan)
        elements = getattr(source, "value", None) if source not in values else values[source]
        elements = elements.detach().double().reshape(-1).numpy()[addresses(box)]
        return np.asarray(elements if part == "value" else elements == part, dtype=float)[None]
    if op in ("const", "lowest", "affine"):
        plain = addresses(Box(attr[0], block.sizes, attr[1])) if op == "affine" else float(attr or -1e300)
        return np.asarray(plain, dtype=float)[None]
    operands = np.broadcast_arrays(*(aligned(arrays[operand], args, rank) for operand, args in block.operands))
    inner = tuple(range(-len(block.inner), 0))
    with np.errstate(all="ignore"):
        result = {
            "add": lambda: sum(operands),
            "mul": lambda: math.prod(operands),
            "and": lambda: math.prod(operands),
            "sum": lambda: math.prod(operands).sum(inner),
            "pow": lambda: operands[0] ** float(attr),
            "fn": lambda: PRIMITIVES[attr].function(*map(torch.tensor, map(np.array, operands))).numpy(),
            "where": lambda: np.where(*operands),
            "gt": lambda: np.greater(*operands),
            "eq": lambda: np.equal(*operands),
            "not": lambda: 1 - operands[0],
            "require": lambda: operands[0],
            "max": lambda: operands[0].max(inner),
            "any": lambda: operands[0].max(inner),
        }.get(op, lambda: np.max(operands, axis=0))()
    return np.asarray(result, dtype=float)


def run_argmax(block, arrays):
    """Each piece of the row has its positions, then its value, and then where that is infinite, if it may be."""
    rank, parts = len(block.sizes), iter(block.operands[1:])
    places, scores = [], []
    for is_finite in block.attr[1]:
        (where, inner), names = next(parts), dict(enumerate(range(rank)))
        names |= {var: rank + k for k, var in enumerate(inner)}
        value, *ends = (
            aligned(arrays[part], tuple(names[var] for var in args), len(names))
            for part, args in itertools.islice(parts, 1 if is_finite else 3)
        )
        value = value if is_finite else np.where(ends[0], -np.inf, np.where(ends[1], np.inf, value))
        scores.append(np.broadcast_to(value, (1, *block.sizes, *where.sizes)).reshape(1, *block.sizes, -1))
        places.append(arrays[where].reshape(-1))
    order = np.concatenate(places).argsort()
    return np.concatenate(places)[order][np.concatenate(scores, -1)[..., order].argmax(-1)]
