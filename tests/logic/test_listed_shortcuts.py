"""Where a proof reads floats as tamer than they are, the pairs that lean on it list that, and no others."""

import pytest
import torch
import torch.nn.functional as F

import structeq


def assumptions(reference, production):
    report = structeq.compare(reference, production, [torch.randn(3, 3)])
    assert report.verdict == "equivalent", report
    return report.to_dict()["assumptions"]


def no_rule(x):
    return torch.linalg.matrix_exp(x)


# The words of the assumption, a pair that leans on it, and one like it that does not.
SHORTCUTS = {
    "cancelled unknown": (
        "gives finite numbers",
        (lambda x: x + 0, lambda x: x + 0 * no_rule(x)),
        (lambda x: x + 2 * no_rule(x), lambda x: (x + no_rule(x)) + no_rule(x)),
    ),
    "cancelled in one output": (
        "gives finite numbers",
        (lambda x: (no_rule(x) * 2, x + 0), lambda x: (no_rule(x) + no_rule(x), x + no_rule(x) - no_rule(x))),
        (lambda x: (no_rule(x) * 2, x * 2), lambda x: (no_rule(x) + no_rule(x), x + x)),
    ),
    "infinity that the reference absorbs": (
        "gives finite numbers",
        (lambda x: no_rule(x).relu(), lambda x: (no_rule(x) + no_rule(x).abs()) / 2),
        (lambda x: (no_rule(x).relu(), x * 2), lambda x: (no_rule(x).relu(), x + x)),
    ),
    "compared unknown": (
        "gives finite numbers",
        (lambda x: no_rule(x) > 0, lambda x: ~(no_rule(x) <= 0)),
        (lambda x: (no_rule(x) > 0) * (x + x), lambda x: (no_rule(x) > 0) * (2 * x)),
    ),
    "softplus": (
        "softplus is log1p",
        (lambda x: F.mish(x), lambda x: x * x.exp().log1p().tanh()),
        (lambda x: 2 * F.mish(x), lambda x: (x + x) * F.softplus(x).tanh()),
    ),
    "softplus under erf": (
        "softplus is log1p",
        (lambda x: F.softplus(x, threshold=30).erf(), lambda x: x.exp().log1p().erf()),
        (lambda x: 2 * F.softplus(x).erf(), lambda x: F.softplus(x).erf() / 0.5),
    ),
    "ranking": (
        "makes no ties",
        (lambda x: x.sigmoid().argmax(1), lambda x: x.argmax(1)),
        (lambda x: (2 * x.sin() * x).sigmoid().argmax(1), lambda x: (x.sin() * (2 * x)).sigmoid().argmax(1)),
    ),
    "sign of zero": (
        "whose sign matters",
        (lambda x: 1 / -x, lambda x: 1 / (0 - x)),
        (lambda x: -x / 3, lambda x: (0 - x) / 3),
    ),
    "sign of zero on both sides": (
        "whose sign matters",
        (lambda x: (x * 2).rsqrt().sigmoid(), lambda x: ((x + 0) * 2).rsqrt().sigmoid()),
        (lambda x: 1 / (0 - x), lambda x: (0 - x).reciprocal()),
    ),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_only_a_proof_that_leans_on_it_lists_it(name):
    words, leaning, other = SHORTCUTS[name]
    assert any(words in text for text in assumptions(*leaning))
    assert not any(words in text for text in assumptions(*other))
