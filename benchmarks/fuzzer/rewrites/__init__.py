"""Transformations that keep a program's values and gradients, ties included.

A rule is given a node and a source of chance. It returns a node that means the same, or None if it does not apply.
What it builds is made of the same ops, so the next rule can transform that in turn.
"""

import random
from collections.abc import Callable, Sequence

from benchmarks.fuzzer.graphs import substituted, walk
from benchmarks.fuzzer.nodes import Node
from benchmarks.fuzzer.rewrites import differentiating, families, reindexing, retiling, splitting

Rule = Callable[[Node, random.Random], Node | None]

KINDS: dict[str, Sequence[Rule]] = {
    "retile": retiling.RULES,
    "reindex": reindexing.RULES,
    "split a reduction": splitting.RULES,
    "differentiate by hand": differentiating.RULES,
}
FAMILIES: dict[str, Sequence[Rule]] = families.RULES


def rewritten(root: Node, rules: Sequence[Rule], chance: random.Random) -> tuple[Node, str] | None:
    """The graph after one of the rules has been applied at one node, and that rule's name."""
    nodes = [node for node in walk(root, into_bodies=True) if not node.may_be_infinite]
    for rule in chance.sample(rules, len(rules)):
        for node in chance.sample(nodes, len(nodes)):
            if replacement := rule(node, chance):
                return substituted(root, {node: replacement}), rule.__name__.replace("_", " ")
    return None
