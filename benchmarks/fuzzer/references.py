"""Random reference programs: a chain of steps from one input, each of which may bring inputs of its own."""

import math
import random
from collections.abc import Callable

from benchmarks.fuzzer.graphs import exp, kept
from benchmarks.fuzzer.nodes import (
    Binary,
    Constant,
    Cumsum,
    DiagonalBlocks,
    Dropout,
    Flip,
    Gather,
    Input,
    Kind,
    Node,
    Norm,
    Pad,
    Ranked,
    Reduce,
    Repeat,
    Roll,
    Scatter,
    Shape,
    Softmax,
    Transpose,
    Triangle,
    Trues,
    Unary,
    Where,
    resized,
)

LONGEST_ENUMERATED = 16  # the prover cuts an axis of up to this length into its elements


class Builder:
    def __init__(self, chance: random.Random, family: str) -> None:
        self._chance, self._family = chance, family
        # The other families bring backwards of their own, which structeq compares whatever the inputs require.
        self._requires_grad = family != "plain" or chance.random() < 0.5
        self._input_count = 0
        long, short = self._long_length(), self._short_length()
        self._lengths = [long, short, self._long_length() if chance.random() < 0.3 else self._short_length()]
        self.start = self._input(tuple(chance.sample([long, chance.choice(self._lengths[1:])], 2)))
        self._values = [self.start]

    def program(self) -> Node:
        x = self._chain(self._chance.choices([1, 2, 3, 4, 6], [38, 37, 18, 5, 2])[0])
        return self._reduction(x) if self._chance.random() < 0.3 else x

    def layer(self) -> Node:
        """A residual block, which keeps the shape of `start`."""
        while (x := self._chain(self._chance.randint(1, 2))).shape != self.start.shape:
            pass
        return self.start + x

    def _chain(self, length: int) -> Node:
        weights: dict[Callable[[Node], Node], int] = {
            self._activate: 4,
            self._combine: 3,
            self._project: 4,
            self._attend: 2,
            self._use_a_statistic: 3,
            self._softmax: 2,
            self._norm: 2,
            self._cumsum: 3,
            self._mask: 4,
            self._move: 3,
            self._index: 3,
            self._rank: 2,
        }
        steps = self._chance.choices(list(weights), list(weights.values()), k=length)
        if own_step := {"triton": self._work_for_a_kernel, "random": self._drop_out}.get(self._family):
            steps[self._chance.randrange(length)] = own_step
        self._values = [self.start]
        for step in steps:
            self._values.append(step(self._values[-1]))
        return self._values[-1]

    def _long_length(self) -> int:
        low, high = (101, 200) if self._chance.random() < 0.6 else (LONGEST_ENUMERATED + 1, 48)
        return self._rounded(self._chance.randint(low, high), self._chance.choice([1, 4, 8]))

    def _short_length(self) -> int:
        return self._rounded(self._chance.choice([3, 3, 4, 5, 6, 7, 12]), 1)

    def _rounded(self, length: int, multiple: int) -> int:
        return length + -length % max(multiple, 2 if self._family == "sharded" else 1)

    def _input(self, shape: Shape, kind: Kind = Kind.FLOAT, bound: int = 0) -> Input:
        self._input_count += 1
        name = {Kind.FLOAT: "x", Kind.INT: "i", Kind.BOOL: "m"}[kind] + str(self._input_count)
        return Input(name, shape, kind, self._requires_grad and kind is Kind.FLOAT, bound)

    def _axis(self, x: Node) -> int:
        """Mostly the longer one."""
        longer = int(x.shape[1] >= x.shape[0])
        return longer if self._chance.random() < 0.75 else 1 - longer

    def _length(self) -> int:
        return self._chance.choice(self._lengths)

    def _reduction(self, x: Node) -> Node:
        return Reduce(x, self._axis(x), self._chance.choice(["sum", "sum", "mean", "logsumexp", "amax"]))

    def _activate(self, x: Node) -> Node:
        function = self._chance.choice(["tanh", "sigmoid", "silu", "relu", "abs", "square", "sin", "exp"])
        return exp(Unary(x, "tanh")) if function == "exp" else Unary(x, function)

    def _combine(self, x: Node) -> Node:
        earlier = [value for value in self._values[:-1] if value.shape == x.shape]
        shape = self._chance.choice([x.shape, resized(x.shape, 0, 1), resized(x.shape, 1, 1)])
        return Binary(x, self._chance.choice("+-**"), self._chance.choice([*earlier, self._input(shape)]))

    def _project(self, x: Node) -> Node:
        if self._chance.random() < 0.7:
            return _scaled_product(x, self._input((x.shape[1], self._length())))
        return _scaled_product(self._input((self._length(), x.shape[0])), x)

    def _attend(self, x: Node) -> Node:
        keys = x if self._chance.random() < 0.3 else self._input((self._length(), x.shape[1]))
        scores = _scaled_product(x, Transpose(keys))
        if self._chance.random() < 0.3:
            return _scaled_product(self._mask(scores), self._input(keys.shape))
        return self._masked_softmax(scores) @ self._input(keys.shape)

    def _use_a_statistic(self, x: Node) -> Node:
        source = Unary(x, "detach") if self._chance.random() < 0.25 else x
        return Binary(x, self._chance.choice("--*"), self._reduction(source))

    def _softmax(self, x: Node) -> Node:
        if self._chance.random() < 0.3:
            return self._masked_softmax(x)
        return Softmax(x, self._axis(x), self._chance.choice(["softmax", "log_softmax"]))

    def _masked_softmax(self, x: Node) -> Node:
        """No row is masked entirely."""
        rows, columns = x.shape
        causal = Triangle(Trues(x.shape), "tril", self._chance.choice([0, max(columns - rows, 0)]))
        masks = [None, causal, causal]
        if rows <= columns:
            masks += [Triangle(causal, "triu", -self._chance.randint(1, 8)), self._blocks(x.shape)]
        mask = self._chance.choice(masks)
        return Softmax(Where(mask, x, Constant(-math.inf)) if mask else x, 1)

    def _norm(self, x: Node) -> Node:
        return Norm(x, self._axis(x), self._chance.choice(["layer_norm", "rms_norm"]), 0.01)

    def _cumsum(self, x: Node) -> Node:
        return Cumsum(x, self._axis(x))

    def _blocks(self, shape: Shape) -> Node:
        return DiagonalBlocks(shape, self._chance.choice([2, 3, 4, 8]))

    def _mask(self, x: Node) -> Node:
        diagonal = self._chance.choice([0, 0, 1, -1, x.shape[1] - x.shape[0]])
        match self._chance.choice(["tril", "tril", "triu", "band", "blocks", "input"]):
            case "band":
                return Triangle(Triangle(x, "tril", diagonal), "triu", diagonal - self._chance.randint(1, 20))
            case "blocks":
                return x * self._blocks(x.shape)
            case "input":
                return kept(self._input(x.shape, Kind.BOOL), x)
            case function:
                return Triangle(x, function, diagonal)

    def _move(self, x: Node) -> Node:
        axis = self._axis(x)
        shift = self._chance.choice([-1, 1]) * self._chance.randint(1, min(3, x.shape[axis] - 1))
        shifted = Pad(x, axis, shift, -shift)
        moves = [shifted, x - shifted, Roll(x, axis, shift), Flip(x, axis), Transpose(x), Repeat(x, axis, 2)]
        return self._chance.choice(moves)

    def _index(self, x: Node) -> Node:
        axis, other_length = self._axis(x), self._length()
        length = x.shape[axis]
        match self._chance.choice(["select", "pick", "scatter"]):
            case "select":
                return Gather(x, axis, self._input(resized((1, 1), axis, other_length), Kind.INT, length))
            case "pick":
                return x - Gather(x, axis, self._input(resized(x.shape, axis, 1), Kind.INT, length))
            case _:
                index = self._input(resized((1, 1), axis, length), Kind.INT, other_length)
                return Scatter(x, axis, index, other_length)

    def _rank(self, x: Node) -> Node:
        axis = self._axis(x)
        count = self._chance.choice([None, 2, min(4, x.shape[axis])])
        return Ranked(x, axis, descending=self._chance.random() < 0.7, count=count)

    def _work_for_a_kernel(self, x: Node) -> Node:
        return self._chance.choice([x - Reduce(x, 1, "mean"), x + Reduce(Unary(x, "detach"), 0, "sum")])

    def _drop_out(self, x: Node) -> Node:
        return Dropout(x, self._chance.choice([0.25, 0.5]))


def _scaled_product(left: Node, right: Node) -> Node:
    """Its elements are about as large as those of its operands."""
    return (left @ right) * 2.0 ** -(left.shape[1].bit_length() // 2)
