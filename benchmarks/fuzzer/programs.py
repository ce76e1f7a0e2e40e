"""From a seed to three programs, and their inputs."""

import hashlib
import importlib.util
import linecache
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks.fuzzer import helpers
from benchmarks.fuzzer.graphs import substituted, walk
from benchmarks.fuzzer.nodes import Input, Kind, Node
from benchmarks.fuzzer.printing import source_of
from benchmarks.fuzzer.references import Builder
from benchmarks.fuzzer.rewrites import FAMILIES, KINDS, Rule, rewritten
from benchmarks.fuzzer.slips import mutated

HAS_TRITON = importlib.util.find_spec("triton") is not None


class Transformation(NamedTuple):
    kind: str
    rule: str


@dataclass(frozen=True)
class Setting:
    """What both programs of a pair are given."""

    inputs: Sequence[Input]
    is_sharded: bool = False

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        return {variable.name: (0, variable.bound - 1) for variable in self.inputs if variable.kind is Kind.INT}

    def tensors(self, seed: int, step: float = 0.0) -> list[torch.Tensor]:
        """With a `step`, the floats lie on a grid, which makes zeros and ties. Every fourth seed has sparse masks."""
        generator = torch.Generator().manual_seed(seed)

        def draw(variable: Input) -> torch.Tensor:
            shape = variable.shape
            if variable.kind is Kind.INT:
                return torch.randint(variable.bound, shape, generator=generator)
            if variable.kind is Kind.BOOL:
                return torch.rand(shape, generator=generator) < (0.5 if (seed + 1) % 4 else 0.4 / shape[-1])
            values = torch.randn(shape, generator=generator)
            return ((values / step).round() * step if step else values).requires_grad_(variable.requires_grad)

        return [draw(variable) for variable in self.inputs]

    def __str__(self) -> str:
        def described(variable: Input) -> str:
            detail = f" below {variable.bound}" if variable.bound else " with grad" if variable.requires_grad else ""
            return f"{variable.name} {list(variable.shape)}{detail}"

        return ", ".join(map(described, self.inputs))


@dataclass(frozen=True)
class Trial:
    family: str
    setting: Setting
    reference: str
    rewritten: str
    mutated: str
    transformations: Sequence[Transformation]
    slip: str


def generate(seed: int) -> Trial:
    chance = random.Random(seed)
    (family,) = chance.choices(["plain", "sharded", "random", "triton" if HAS_TRITON else "plain"], [88, 5, 3, 4])
    layers = chance.choices([1, 2, 3, 5], [90, 7, 2, 1])[0]
    transformations: list[Transformation] = []
    while not transformations:
        builder = Builder(chance, family)
        reference = builder.layer() if layers > 1 else builder.program()
        production, transformations = _transformed(reference, family, chance)
    faulty, slip = mutated(production, chance)
    blocks = [[graph] * layers for graph in (reference, production, production)]
    blocks[-1][chance.randrange(layers)] = faulty
    graphs = [_stacked(block, builder.start) for block in blocks]
    if layers > 1:
        transformations.append(Transformation("stack layers", f"{layers} layers"))
    inputs = list({node.name: node for node in walk(graphs[0]) if isinstance(node, Input)}.values())
    sources = (source_of(graph, inputs) for graph in graphs)
    return Trial(family, Setting(inputs, family == "sharded"), *sources, transformations, slip)


def _transformed(graph: Node, family: str, chance: random.Random) -> tuple[Node, list[Transformation]]:
    """No transformations are listed if the first that was drawn, or the family's own, applies nowhere."""
    count = chance.choices([1, 2, 3], [68, 26, 6])[0] - (family != "plain")
    kinds = chance.choices(list(KINDS), [2, 4, 3, 3], k=count)
    plan: list[tuple[str, Sequence[Rule]]] = [(kind, KINDS[kind]) for kind in kinds]
    if family != "plain":  # a kernel needs the reference's own ops, and nothing may take a rank's half for the whole
        plan.insert(len(plan) if family == "sharded" else 0, (family, FAMILIES[family]))
    done: list[Transformation] = []
    for kind, rules in plan:
        if outcome := rewritten(graph, rules, chance):
            graph, rule = outcome
            done.append(Transformation(kind, rule))
        elif kind == family or not done:
            return graph, []
    return graph, done


def _stacked(blocks: Sequence[Node], start: Input) -> Node:
    """Each block reads the one before it in place of `start`, and has other inputs of its own."""
    x = blocks[0]
    for layer, block in enumerate(blocks[1:], 2):
        own = {node: node.changed(name=f"{node.name}_{layer}") for node in walk(block) if isinstance(node, Input)}
        x = substituted(block, own | {start: x})
    return x


def compiled(source: str, to_run: bool, **names: object) -> Callable:
    namespace = {name: value for name, value in vars(helpers).items() if not name.startswith("_")} | names
    if HAS_TRITON:
        namespace |= importlib.import_module("benchmarks.fuzzer.kernels").names(twins=to_run)
    file = f"/fuzzed/{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads a kernel's source
    exec(compile(source, file, "exec"), namespace)
    return namespace["twin" if to_run and "twin" in namespace else "forward"]
