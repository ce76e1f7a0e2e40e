"""What Python repeats is rolled. The graph is held against eager execution, and its proof against near misses."""

import itertools
import random

import pytest
import torch

import structeq
from structeq.ir.graph import GENERATOR
from structeq.normalise import Constants, normalise
from structeq.normalise.builder import Builder
from structeq.normalise.nest import nests_under
from structeq.normalise.rolling import Family, NotRollable, rolled
from structeq.normalise.substitution import Circular
from structeq.pipeline import proving
from structeq.search.repeats import finding, loops_in
from structeq.search.repeats.templates import Lines
from tests.logic.long_axes import agree_eagerly, is_proved
from tests.normal_form_oracle import evaluate_regions
from tests.oracles import traced

ROWS, WIDTH = 2, 3


def network(x, gates, state, wrong_at=None, is_respelled=False):
    states = []
    for step, (own, gate) in enumerate(zip(x.unbind(1), gates.unbind(1))):
        total = (state + 1) * gate + own - gate if is_respelled else state * gate + own
        states.append(state := torch.sin(total + own if step == wrong_at else total))
    return torch.stack(states, 1)


def gated(x, gates, state, wrong_at=None):
    for step, (own, gate) in enumerate(zip(x.unbind(1), gates.unbind(1))):
        state = state * gate.exp() + (2 * own if step == wrong_at else own)
    return state


def gated_at_once(x, gates, state):
    return state * gates.sum(1).exp() + ((gates.sum(1, keepdim=True) - gates.cumsum(1)).exp() * x).sum(1)


def written_in_place(x, gates, state, wrong_at=None):
    out = torch.zeros_like(x)
    for step in reversed(range(x.shape[1])):
        out[:, step] = x[:, step] * gates[:, step - (step == wrong_at)] + state
    return out


PAIRS = {
    "lockstep": (lambda *inputs: network(*inputs, is_respelled=True), network),
    "closed form": (gated_at_once, gated),
    "no state": (lambda x, gates, state: x * gates + state[:, None], written_in_place),
}


def inputs(trips):
    shapes = [(ROWS, trips, WIDTH), (ROWS, trips, WIDTH), (ROWS, WIDTH)]
    return [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]


def evaluated(graph, values):
    """The results, with each recurrence solved by iterating until nothing changes."""
    values = dict(values)
    for own in graph.recurrences:
        values |= {leaf.attr: torch.zeros(leaf.numel) for leaf in (own.before, own.final)}
    for _ in range(sum(own.shape[1] + 1 for own in graph.recurrences)):
        for own in graph.recurrences:
            initial, after = (part.view(1, -1, own.shape[2]) for part in evaluate_regions(own[3:5], values))
            states = torch.cat([initial, after.flip(1) if own.runs_backwards else after], 1)
            values[own.before.attr] = states[:, :-1].flip(1) if own.runs_backwards else states[:, :-1]
            values[own.final.attr] = states[:, -1]
    return evaluate_regions(graph.results.values(), values)


def normal_form(program, trips):
    trace, constants = traced(program, inputs(trips)), Constants()
    variables = (*trace.inputs, trace.cotangents["output"])
    values = {own: torch.randn(own.meta.shape, dtype=torch.float64) / 2 for own in variables}
    graph = normalise(trace.graph, constants)
    del graph.results[GENERATOR]
    return graph, Builder(constants), values


@pytest.mark.parametrize("name", PAIRS)
def test_a_rolled_graph_computes_what_the_program_does(name):
    program = PAIRS[name][1]
    graph, builder, values = normal_form(program, 14)
    own, _ = rolled(builder, [graph, graph], loops_in([graph, graph]))
    *leaves, cotangent = (value.clone().requires_grad_() for value in values.values())
    output = program(*leaves)
    expected = [output, *torch.autograd.grad(output, leaves, cotangent)]
    assert len(own.graph.nodes) < len(graph.nodes)
    torch.testing.assert_close(evaluated(own.graph, values), [tensor.detach().flatten() for tensor in expected])


@pytest.mark.parametrize("name", PAIRS)
def test_the_prover_gets_no_more_nodes_from_a_longer_loop(monkeypatch, name):
    sizes, prove = [], proving.prove

    def counting(reference, production, *arguments):
        sizes.append(len(nests_under(region.node for region in production.roots)))
        return prove(reference, production, *arguments)

    monkeypatch.setattr(proving, "prove", counting)
    assert is_proved(*PAIRS[name], inputs(20))
    short = sizes[-1]
    assert is_proved(*PAIRS[name], inputs(120)) and sizes[-1] <= 1.2 * short


@pytest.mark.parametrize(("name", "wrong_at"), list(itertools.product(PAIRS, [0, 6, 11])))
def test_a_slip_in_one_trip_is_refuted_and_located(name, wrong_at):
    reference, production = PAIRS[name]
    programs = reference, lambda *given: production(*given, wrong_at=wrong_at)
    given = inputs(12)
    assert not agree_eagerly(*programs, given)
    report = structeq.compare(*programs, given)
    assert report.verdict == "different" and "a bug in structeq" not in str(report)
    line = report.to_dict()["divergences"][0]["production"]["line"]
    assert 0 < line - production.__code__.co_firstlineno <= 4


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_search_proposes_each_element_keeps_its_value(seed):
    graph, builder, values = normal_form(network, 12)
    chance, loops = random.Random(seed), loops_in([graph, graph])[0]
    family = chance.choice(chance.choice(loops))
    first, second = chance.sample(range(len(family.members)), 2)
    for column in (family.members, family.operands)[: chance.choice([1, 2, 2])]:
        column[first], column[second] = column[second], column[first]
    lies = [[Family(list(own.members), list(own.operands)) for own in loop] for loop in loops]
    try:
        own, _ = rolled(builder, [graph, graph], [lies, lies])
    except (NotRollable, Circular):
        return
    torch.testing.assert_close(evaluated(own.graph, values), evaluate_regions(graph.results.values(), values))


def test_nests_that_another_loop_has_taken_start_no_loop():
    graph, _, _ = normal_form(network, 24)
    lines = Lines(graph.nodes, finding.SHORTEST)
    assert finding._loop_from(lines, lines.groups[0], taken=set(graph.nodes)) == ([], [])


def test_layers_whose_weights_have_other_ranges_are_not_one_stack():
    def layers(x, weights, activation):
        for weight in weights:
            x = torch.sin(x * activation(weight))
        return x

    programs = (lambda x, w: layers(x, w, torch.clone)), (lambda x, w: layers(x, w, torch.abs))
    given = [torch.randn(20), [torch.rand(20) for _ in range(12)]]
    ranges = {f"w.{layer}": (0, None) for layer in range(12)}
    assert structeq.compare(*programs, given, ranges=ranges).verdict == "equivalent"
    assert structeq.compare(*programs, given, ranges=ranges | {"w.7": (-1, None)}).verdict == "different"


@pytest.mark.parametrize("seed", range(8))
def test_many_writes_and_their_gradients_are_as_in_eager(seed):
    chance = random.Random(seed)
    boxes = [(chance.randrange(6), start := chance.randrange(30), start + chance.randint(1, 4)) for _ in range(70)]

    def program(x):
        out = torch.zeros_like(x)
        for number, (row, start, stop) in enumerate(boxes):
            out[row, start:stop] = x[row, start:stop] * number + out[row - 1, start:stop]
        return out

    trace, x = traced(program, [torch.randn(6, 32, requires_grad=True)]), torch.randn(6, 32).double().requires_grad_()
    cotangent, output = torch.randn(6, 32).double(), program(x)
    results = map(normalise(trace.graph, Constants()).results.get, ("output", "x.grad"))
    actual = evaluate_regions(results, {trace.inputs[0]: x.detach(), trace.cotangents["output"]: cotangent})
    torch.testing.assert_close(actual, [output.flatten(), torch.autograd.grad(output, x, cotangent)[0].flatten()])


# A loss in chunks, whose labels are shifted, and whose total starts from zero.

CHUNK, LENGTH = 8, 128


def labels_of(tokens):
    return torch.nn.functional.pad(tokens, (0, 1))[:, 1:].contiguous().view(-1)


def outer_products(x, tokens):
    return x.tanh().T @ (x * labels_of(tokens)[:, None])


def outer_products_in_chunks(x, tokens, wrong_at=None):
    total = x.new_zeros(WIDTH, WIDTH)
    for number, (rows, labels) in enumerate(zip(x.split(CHUNK), labels_of(tokens).split(CHUNK))):
        term = rows.tanh().T @ (rows * labels[:, None])
        total = total + term
        if number == wrong_at:
            total = total + term
    return total


def chunked_inputs():
    return [torch.randn(2 * LENGTH, WIDTH), torch.randint(5, (2, LENGTH))]


def test_every_chunk_is_rolled_although_the_total_has_one_addition_fewer():
    x, tokens = given = chunked_inputs()
    trace, constants = traced(outer_products_in_chunks, given), Constants()
    graph = normalise(trace.graph, constants)
    loops = loops_in([graph, graph])
    assert [len(loop[0].members) for loop in loops[0]] == [2 * LENGTH // CHUNK]
    own, _ = rolled(Builder(constants), [graph, graph], loops)
    (actual,) = evaluate_regions([own.graph.results["output"]], dict(zip(trace.inputs, (x.double(), tokens))))
    torch.testing.assert_close(actual, outer_products(x.double(), tokens).flatten())
    assert len(own.graph.nodes) < 20 and is_proved(outer_products, outer_products_in_chunks, given)


@pytest.mark.parametrize("wrong_at", [0, 15, 31])
def test_a_chunk_that_is_added_twice_is_not_proved(wrong_at):
    assert not is_proved(outer_products, lambda *given: outer_products_in_chunks(*given, wrong_at), chunked_inputs())
