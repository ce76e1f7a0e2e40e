"""Verdicts on mixtures of experts and packed sequences, each with a near miss."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import structeq
from benchmarks.fuzzer import ragged
from benchmarks.fuzzer.judging import FAILURES, Effort, judge

QUICK = Effort(refutes=False, watches_modules=False)


def trial_with(family, spelling):
    """Against the task's first spelling, which has fixed shapes."""
    first = next(iter(ragged.TASKS[family].spellings.values())).strip().splitlines()[-1].strip()
    trials = map(ragged.generate, range(10_000))
    return next(
        own for own in trials if own.transformations[0].rule == f"{family}: {spelling}" and first in own.reference
    )


@pytest.mark.parametrize(
    ("family", "spelling"),
    [(name, own) for name, task in ragged.TASKS.items() for own in list(task.spellings)[1:] if own != "elements"],
)
def test_each_spelling_is_proved_and_its_slip_is_not(family, spelling):
    trial = trial_with(family, spelling)
    assert judge(trial, "rewrite", QUICK).name == "equivalent"
    assert judge(trial, "mutation", QUICK._replace(timeout=2)).name not in FAILURES


def routed(x, expert, weight):
    return torch.einsum("td,tdo->to", x, weight[expert]).tanh()


def routed_inputs(experts=2):
    return [torch.randn(12, 3, requires_grad=True), torch.arange(12) % experts, torch.randn(experts, 3, 3)]


def compared_with_routed(production, **options):
    return structeq.compare(routed, production, routed_inputs(), ranges={"expert": (0, 1)}, **options)


@pytest.mark.parametrize(
    ("body", "verdict"),
    [("pass", "equivalent"), ("y += 1", "different"), ("skipped = skipped + 1", "different")],
)
def test_a_body_is_skipped_only_if_it_would_have_done_nothing(body, verdict):
    names = {"torch": torch}
    source = f"""
def production(x, expert, weight):
    y, skipped = torch.zeros_like(x), 0
    for e in range(2):
        (rows,) = torch.where(expert == e)
        if rows.numel() == 0:
            continue
        y.index_add_(0, rows, (x[rows] @ weight[e]).tanh())
        {body}
    return y + {0 if body == "pass" else -2} + skipped
"""
    exec(source, names)
    assert compared_with_routed(names["production"]).verdict == verdict


@pytest.mark.parametrize(("undone", "verdict"), [(torch.argsort, "equivalent"), (torch.clone, "different")])
def test_ranks_exchange_as_many_rows_as_the_data_says(undone, verdict):
    def exchange(rows, incoming, outgoing):
        received = rows.new_empty(sum(incoming), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), incoming, outgoing)
        return received

    def production(x, expert, weight):
        order, sending = expert.argsort(stable=True), expert.bincount(minlength=2)
        dist.all_to_all_single(receiving := torch.empty_like(sending), sending)
        rows = exchange(x[order], receiving.tolist(), sending.tolist())
        return exchange((rows @ weight[0]).tanh(), sending.tolist(), receiving.tolist())[undone(order)]

    layout = {"mesh": {"ep": 2}, "placements": {name: [Shard(0)] for name in ("x", "expert", "weight", "output")}}
    inputs = [own.detach() for own in routed_inputs()]
    assert structeq.compare(routed, production, inputs, ranges={"expert": (0, 1)}, **layout).verdict == verdict


def running_sums(x, offsets):
    return torch.cat([part.cumsum(0) for part in x.split(offsets.diff().tolist())])


def masked_sums(x, offsets):
    at = torch.arange(len(x))
    sequence = (at[:, None] >= offsets).sum(1)
    return ((sequence[:, None] == sequence) & (at[:, None] >= at)).float() @ x


@pytest.mark.parametrize(("asserts", "verdict"), [(True, "equivalent"), (False, "different")])
def test_the_references_asserts_are_facts(asserts, verdict):
    def reference(x, offsets):
        assert not asserts or (offsets[0] == 0 and offsets[-1] == len(x) and (offsets.diff() > 0).all())
        return masked_sums(x, offsets)

    inputs = [torch.randn(70, 2), torch.tensor([0, 30, 45, 70])]
    assert structeq.compare(reference, running_sums, inputs, ranges={"offsets": (0, 70)}).verdict == verdict


def test_the_search_finds_a_sequence_of_length_one_in_a_program_with_no_graph():
    def production(x, offsets):
        lengths = offsets.diff().numpy().tolist()
        return torch.cat([part.cumsum(0) * (len(part) > 1) for part in x.split(lengths)])

    def reference(x, offsets):
        assert offsets[0] == 0 and offsets[-1] == len(x) and (offsets.diff() > 0).all()
        return masked_sums(x, offsets)

    result = structeq.compare(reference, production, [torch.randn(700, 2), torch.tensor([0, 300, 450, 700])])
    assert result.verdict == "different"
    assert "a sequence of length 1" in str(result)
