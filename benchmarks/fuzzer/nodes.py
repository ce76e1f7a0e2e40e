"""The nodes of a random program. Every value is a matrix, and an axis of length 1 broadcasts.

A node knows its shape, the kind of its elements, and a template of its source, which names its fields.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

Shape = tuple[int, int]
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_node = dataclass(frozen=True, eq=False)


class Kind(enum.IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class ShapeError(ValueError):
    """The operands of a node do not fit together."""


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (shape[0], length) if axis else (length, shape[1])


def _require(fits: bool) -> None:
    if not fits:
        raise ShapeError


def _broadcast(*shapes: Shape) -> Shape:
    rows, columns = ({shape[axis] for shape in shapes} - {1} for axis in (0, 1))
    _require(len(rows) <= 1 and len(columns) <= 1)
    return max(rows, default=1), max(columns, default=1)


def _infix(operator: str, is_reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    def method(node: Node, other: Node | float) -> Node:
        other = other if isinstance(other, Node) else Constant(other)
        return Binary(other, operator, node) if is_reflected else Binary(node, operator, other)

    return method


@_node
class Node:
    """Nodes are compared by identity, so `==` on their elements is spelled `equals`."""

    template = ""

    @cached_property
    def fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def children(self) -> list[Node]:
        """The operands, and the bodies of a hand-written function."""
        groups = (value if isinstance(value, tuple) else (value,) for value in self.fields.values())
        return [item for group in groups for item in group if isinstance(item, Node)]

    @property
    def operands(self) -> list[Node]:
        return self.children

    @cached_property
    def shape(self) -> Shape:
        return _broadcast(*(operand.shape for operand in self.operands))

    @cached_property
    def kind(self) -> Kind:
        return max(child.kind for child in self.children)

    @cached_property
    def needs_grad(self) -> bool:
        return self.kind is Kind.FLOAT and any(operand.needs_grad for operand in self.operands)

    @cached_property
    def may_be_infinite(self) -> bool:
        return any(child.may_be_infinite for child in self.children)

    def changed(self, **fields: object) -> Node:
        return dataclasses.replace(self, **fields)

    def mapped(self, function: Callable[[Node], Node]) -> Node:
        """The same op on other children."""

        def visit(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return function(value) if isinstance(value, Node) else value

        fields = {name: visit(value) for name, value in self.fields.items()}
        return self if fields == self.fields else self.changed(**fields)

    def __matmul__(self, other: Node) -> Node:
        return Matmul(self, other)

    __add__, __sub__, __mul__, __truediv__, __floordiv__, __mod__, __and__ = map(
        _infix, ("+", "-", "*", "/", "//", "%", "&")
    )
    __lt__, __le__, __gt__, __ge__, equals, differs_from = map(_infix, COMPARISONS)
    __rsub__ = _infix("-", is_reflected=True)


# Leaves.


@_node
class Variable(Node):
    name: str
    size: Shape
    holds: Kind = Kind.FLOAT
    requires_grad: bool = False

    template = "{name}"
    shape = property(lambda self: self.size)
    kind = property(lambda self: self.holds)
    needs_grad = property(lambda self: self.requires_grad)


@_node
class Input(Variable):
    bound: int = 0  # indices lie below it


@_node
class Argument(Variable):
    """A variable in the bodies of a hand-written function."""


@_node
class Constant(Node):
    value: float

    shape = (1, 1)
    template = property(lambda self: "-math.inf" if self.value == -math.inf else "{value}")
    kind = property(lambda self: Kind.FLOAT if isinstance(self.value, float) else Kind.INT)
    may_be_infinite = property(lambda self: math.isinf(self.value))


@_node
class Arange(Node):
    axis: int
    start: int
    stop: int

    kind = Kind.INT
    template = property(lambda self: "torch.arange({start}, {stop})" + ("[None]" if self.axis else "[:, None]"))
    shape = property(lambda self: resized((1, 1), self.axis, self.stop - self.start))


@_node
class Trues(Node):
    size: Shape

    kind = Kind.BOOL
    template = "torch.ones({size}, dtype=torch.bool)"
    shape = property(lambda self: self.size)


@_node
class DiagonalBlocks(Node):
    size: Shape
    side: int

    kind = Kind.BOOL
    shape = property(lambda self: self.size)

    @property
    def template(self) -> str:
        identity = f"torch.eye({math.ceil(max(self.size) / self.side)}, dtype=torch.bool)"
        return identity + ".repeat_interleave({side}, 0).repeat_interleave({side}, 1)[:{size[0]}, :{size[1]}]"


# Ops on elements.


@_node
class Unary(Node):
    x: Node
    function: str

    template = property(lambda self: "F.silu({x})" if self.function == "silu" else "{x}.{function}()")
    needs_grad = cached_property(lambda self: self.function != "detach" and self.x.needs_grad)
    may_be_infinite = cached_property(lambda self: self.function != "exp" and self.x.may_be_infinite)


@_node
class Binary(Node):
    left: Node
    operator: str
    right: Node

    @property
    def template(self) -> str:
        return "torch.{operator}({left}, {right})" if self.operator.isalpha() else "({left} {operator} {right})"

    @cached_property
    def kind(self) -> Kind:
        return Kind.BOOL if self.operator in COMPARISONS else max(self.left.kind, self.right.kind)


@_node
class Where(Node):
    condition: Node
    yes: Node
    no: Node

    template = "torch.where({condition}, {yes}, {no})"


@_node
class Dropout(Node):
    x: Node
    rate: float
    template: str = "F.dropout({x}.contiguous(), {rate})"


# Ops on whole matrices.


@_node
class Matmul(Node):
    left: Node
    right: Node

    template = "({left} @ {right})"

    @cached_property
    def shape(self) -> Shape:
        _require(self.left.shape[1] == self.right.shape[0])
        return self.left.shape[0], self.right.shape[1]


@_node
class Transpose(Node):
    x: Node

    template = "{x}.T"
    shape = cached_property(lambda self: self.x.shape[::-1])


@_node
class Reshape(Node):
    x: Node
    size: Shape

    template = "{x}.reshape{size}"

    @cached_property
    def shape(self) -> Shape:
        _require(math.prod(self.size) == math.prod(self.x.shape))
        return self.size


@_node
class Expand(Node):
    x: Node
    size: Shape

    template = "{x}.expand{size}"

    @cached_property
    def shape(self) -> Shape:
        _require(_broadcast(self.x.shape, self.size) == self.size)
        return self.size


@_node
class Triangle(Node):
    x: Node
    function: str  # tril or triu
    diagonal: int

    template = "{x}.{function}({diagonal})"


# Ops along one axis.


@_node
class Along(Node):
    """It treats each position of the other axis alike, and on its own."""

    x: Node
    axis: int

    kind = cached_property(lambda self: self.x.kind)

    @property
    def length(self) -> int:
        """Of the operand."""
        return self.x.shape[self.axis]

    @property
    def new_length(self) -> int:
        return self.length

    @cached_property
    def shape(self) -> Shape:
        _require(self.new_length > 0)
        return resized(self.x.shape, self.axis, self.new_length)


@_node
class Reduce(Along):
    function: str  # sum, mean, amax or logsumexp

    template = "{x}.{function}({axis}, True)"
    new_length = 1


@_node
class Softmax(Along):
    function: str = "softmax"  # or log_softmax

    template = "{x}.{function}({axis})"
    may_be_infinite = False  # only softmax is given a mask, and each row keeps an element


@_node
class Norm(Along):
    function: str  # layer_norm or rms_norm
    eps: float

    @property
    def template(self) -> str:
        turn = "" if self.axis else ".T"
        return f"F.{self.function}({{x}}{turn}, ({self.length},), eps={self.eps}){turn}"


@_node
class Cumsum(Along):
    template = "{x}.cumsum({axis})"


@_node
class Flip(Along):
    template = "{x}.flip({axis})"


@_node
class Roll(Along):
    shift: int

    template = "{x}.roll({shift}, {axis})"


@_node
class Pad(Along):
    """A negative amount cuts, so this shifts too."""

    before: int
    after: int

    template = property(lambda self: "F.pad({x}, (" + ("" if self.axis else "0, 0, ") + "{before}, {after}))")

    @property
    def new_length(self) -> int:
        _require(self.length + min(self.before, 0) + min(self.after, 0) > 0)
        return self.before + self.length + self.after


@_node
class Slice(Along):
    start: int
    stop: int

    template = property(lambda self: "{x}[:, {start}:{stop}]" if self.axis else "{x}[{start}:{stop}]")

    @property
    def new_length(self) -> int:
        _require(self.start >= 0 and self.stop <= self.length)
        return self.stop - self.start


@_node
class Repeat(Along):
    times: int

    template = "{x}.repeat_interleave({times}, {axis})"
    new_length = property(lambda self: self.length * self.times)


@_node
class Indexed(Along):
    """The index is either one for all positions of the other axis, or has its own for each."""

    index: Node

    @property
    def shares_its_index(self) -> bool:
        return self.index.shape[1 - self.axis] == 1

    @cached_property
    def shape(self) -> Shape:
        _require(self.index.shape[1 - self.axis] in (1, self.x.shape[1 - self.axis]))
        return resized(self.x.shape, self.axis, self.new_length)


@_node
class Gather(Indexed):
    @property
    def template(self) -> str:
        if not self.shares_its_index:
            return "{x}.gather({axis}, {index})"
        return "{x}[:, {index}.flatten()]" if self.axis else "{x}.index_select(0, {index}.flatten())"

    new_length = property(lambda self: self.index.shape[self.axis])


@_node
class Scatter(Indexed):
    """Adds into zeros."""

    places: int

    @property
    def template(self) -> str:
        call = "index_add({axis}, {index}.flatten()" if self.shares_its_index else "scatter_add({axis}, {index}"
        return f"torch.zeros{self.shape}.{call}, {{x}})"

    @property
    def new_length(self) -> int:
        _require(self.index.shape[self.axis] == self.length)
        return self.places


@_node
class Ranked(Along):
    """A stable sort, or with a `count`, `topk`."""

    descending: bool = False
    count: int | None = None
    part: str = "values"  # or indices

    kind = cached_property(lambda self: self.x.kind if self.part == "values" else Kind.INT)

    @property
    def template(self) -> str:
        if self.count is None:
            return "{x}.sort(dim={axis}, descending={descending}, stable=True).{part}"
        return "{x}.topk({count}, {axis}, largest={descending}).{part}"

    @property
    def new_length(self) -> int:
        _require((self.count or 0) <= self.length)
        return self.count or self.length


@_node
class Cat(Node):
    pieces: tuple[Node, ...]
    axis: int

    template = "torch.cat([{pieces}], {axis})"

    @cached_property
    def shape(self) -> Shape:
        _require(len({piece.shape[1 - self.axis] for piece in self.pieces}) == 1)
        return resized(self.pieces[0].shape, self.axis, sum(piece.shape[self.axis] for piece in self.pieces))


# Ops that only production has.


@_node
class HandWritten(Node):
    """A call of an `autograd.Function`. Its bodies read the `parameters`, `grad`, and the saved `result`."""

    arguments: tuple[Node, ...]
    parameters: tuple[Argument, ...]
    forward: Node
    backward: tuple[Node | None, ...]
    result_shape: Shape

    operands = property(lambda self: list(self.arguments))

    @cached_property
    def shape(self) -> Shape:
        _require(self.forward.shape == self.result_shape)
        for argument, parameter, gradient in zip(self.arguments, self.parameters, self.backward):
            _require(argument.shape == parameter.shape == (gradient or parameter).shape)
        return self.result_shape


@_node
class Collective(Node):
    """One of those in `helpers.py`, among two ranks."""

    x: Node
    function: str
    axis: int | None = None

    template = property(lambda self: "{function}({x})" if self.axis is None else "{function}({x}, {axis})")

    @cached_property
    def shape(self) -> Shape:
        rows, columns = shape = self.x.shape
        if self.function == "exchanged":
            _require(columns % 2 == 0)
            return 2 * rows, columns // 2
        if self.axis is None:
            return shape
        length = shape[self.axis]
        _require(self.function == "joined" or length % 2 == 0)
        return resized(shape, self.axis, 2 * length if self.function == "joined" else length // 2)


@_node
class Centred(Node):
    """A kernel of `kernels.py`, which takes each row's mean from it."""

    x: Node
    block: int
    columns: int
    other: float = 0.0

    template = "centred({x}, block={block}, columns={columns}, other={other})"


@_node
class ColumnSums(Node):
    """A kernel of `kernels.py`, with no backward."""

    x: Node
    rows: int

    template = "column_sums({x}, rows={rows})[None]"
    shape = cached_property(lambda self: (1, self.x.shape[1]))
