"""One proof for every size in a range, where a constant is only the length of the inputs' axes.

The inputs get the greatest length, and one more input says how much of it is used. The programs see that much, with a
size that depends on data. Their results are padded with zeros again, and their sizes are compared too.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from structeq.commands.vary.ranges import Range
from structeq.errors import CaptureError, NotReplayable
from structeq.ir.graph import Meta
from structeq.options import Options
from structeq.pipeline import capture_one, compare_pair
from structeq.programs import trees
from structeq.programs.loading import FilePair
from structeq.programs.loading.overrides import assigned_by
from structeq.programs.pins import Pinned
from structeq.programs.program import Hooks, Inputs, Instance, Program
from structeq.runtime import private
from structeq.runtime.progress import Listener
from structeq.tracing.ragged.tensor import Ragged
from structeq.tracing.symbolic import Symbolic

_FACTORIES = frozenset({"randn", "rand", "zeros", "ones", "empty", "full", "randint"})
_TO_PYTHON = frozenset({"shape", "size", "numel", "nelement", "nbytes", "stride", "item", "tolist", "numpy"})


def is_proved(pair: FilePair, name: str, sizes: Range, options: Options, listener: Listener) -> bool:
    """Raises a `StructeqError` for some of the pairs that it cannot prove."""
    if sizes.low == sizes.high or not _is_only_a_length(pair, name):
        return False
    least, most = (capture_one(pair.with_overrides({name: end}), options)[1] for end in (sizes.low, sizes.high))
    axes = {}
    for short, long in zip(least.variables, most.variables, strict=True):
        changing = [axis for axis, ends in enumerate(zip(short.meta.shape, long.meta.shape)) if ends[0] != ends[1]]
        if changing:
            is_plain = long.kind == "input" and long.meta == Meta.contiguous(long.meta.shape, long.meta.dtype)
            if (
                len(changing) > 1
                or not is_plain
                or isinstance(long, Pinned)
                or long.meta.shape[changing[0]] != sizes.high
            ):
                return False
            axes[long.name] = changing[0]
    return bool(axes) and compare_pair(_Padded(pair, name, sizes, axes), options, listener).passed


def _is_only_a_length(pair: FilePair, name: str) -> bool:
    """Whether the files read it nowhere but in `get_inputs`, as a size in a call such as `torch.randn(N, 8)`."""
    if pair.scripts.keys() != pair.paths.keys() or pair.settings.by_file.keys() - {*pair.paths.values()}:
        return False
    statements = [own for source in pair.sources for own in source.tree.body if not _is_inert(own)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    makers = [own for own in statements if isinstance(own, ast.FunctionDef) and own.name == "get_inputs"]
    within = [node for maker in makers for node in ast.walk(maker)]
    if any(_reads(node, "get_inputs") for node in nodes if node not in makers) or any(map(_may_ask_a_size, within)):
        return False
    return {node for node in nodes if _reads(node, name)} <= {size for node in within for size in _sizes_in(node)}


def _is_inert(statement: ast.stmt) -> bool:
    """The ranges themselves, and what runs only when the file is a script."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse
    return isinstance(statement, ast.Assign | ast.AnnAssign) and assigned_by(statement) == {"VARY"}


def _may_ask_a_size(node: ast.AST) -> bool:
    """A length could become a Python value in that way, which a proof would take for a constant."""
    if isinstance(node, ast.Call):
        is_a_method = isinstance(node.func, ast.Attribute) and hasattr(torch.Tensor, node.func.attr)
        return not (is_a_method or ast.unparse(node.func).startswith("torch."))
    return isinstance(node, ast.If | ast.IfExp | ast.While) or getattr(node, "attr", None) in _TO_PYTHON


def _reads(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    spelling = (getattr(node, field, None) for field in ("attr", "name", "value"))  # an attribute, import or string
    return any(isinstance(word, str) and word == name for word in spelling)


def _sizes_in(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call) and (factory := ast.unparse(node.func).removeprefix("torch.")) in _FACTORIES:
        for argument in node.args:
            if isinstance(argument, ast.Tuple | ast.List):
                yield from argument.elts
            elif factory not in ("full", "randint"):  # whose bare arguments are values
                yield argument


class _Padded(FilePair):
    def __init__(self, pair: FilePair, name: str, sizes: Range, axes: Mapping[str, int]) -> None:
        overrides = {**pair.overrides, name: sizes.high}
        super().__init__(pair.paths["reference"], pair.paths["production"], pair.with_files, overrides)
        self._sizes, self._axes = sizes, axes

    @property
    def constants(self) -> dict[str, Any]:
        """None is to be made smaller."""
        return {}

    def reference(self) -> tuple[Program, Inputs]:
        program, inputs = super().reference()

        def make() -> Any:
            examples, used = inputs.make(), torch.tensor(self._sizes.high)
            return {**examples, "used length": used} if isinstance(examples, Mapping) else [*examples, used]

        return self._wrapped(program), dataclasses.replace(inputs, make=make)

    def production(self) -> Program:
        program = super().production()
        if program.mesh or dataclasses.replace(program.hooks, convert_state_dict=None) != Hooks():
            raise CaptureError("a mesh, a conversion or a donated input needs fixed sizes")
        return self._wrapped(program)

    def _wrapped(self, program: Program) -> Program:
        return _PaddedProgram(**vars(program), axes=self._axes, sizes=self._sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PaddedProgram(Program):
    axes: Mapping[str, int]  # by input
    sizes: Range

    def build(self, evaluation_mode: bool) -> Instance:
        return _PaddedInstance(self, super().build(evaluation_mode).target)


class _PaddedInstance(Instance):
    program: _PaddedProgram

    def call(self, arguments: Mapping[str, Any]) -> Any:
        *own, (_, used) = arguments.items()
        if type(used) is not Symbolic:
            raise NotReplayable("only a traced forward runs on a part of its inputs")
        (low, high, step), copies = self.program.sizes, list[torch.Tensor]()
        length = used.clamp(low // step, high // step).item() * step

        def used_part(name: str, leaf: Any) -> Any:
            if (axis := self.program.axes.get(name)) is None:
                return leaf
            copies.append(leaf.narrow(axis, 0, length).clone(memory_format=torch.contiguous_format))
            return copies[-1]

        given = {name: trees.map_named_leaves(tree, name, used_part) for name, tree in own}
        returned = super().call(given)
        outputs, saved = (returned, None) if self.uses_autograd else returned
        results = [leaf for leaf in private.tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        _check_unchanged(copies)
        lengths = [torch.full((), size) for result in results for size in result.shape]
        padded = trees.map_leaves(outputs, _padded), lengths
        shapes = [result.shape for result in results if result.is_floating_point()]
        if self.form == "loss":
            return padded, _padded_gradients(saved, length)
        return padded if self.uses_autograd else (padded, (saved, shapes, copies, length))

    def call_backward(
        self, saved: Any, outputs: dict[str, torch.Tensor], cotangents: Mapping[str, torch.Tensor | None]
    ) -> Any:
        own, shapes, copies, length = saved
        parts = {
            name: None if whole is None else _start_of(whole, shape).clone(memory_format=torch.contiguous_format)
            for (name, whole), shape in zip(cotangents.items(), shapes, strict=True)
        }
        if any(part is None for part in parts.values()):
            raise CaptureError("an output has no gradient")
        gradients = super().call_backward(own, outputs, parts)
        _check_unchanged(copies)
        return _padded_gradients(gradients, length)


def _padded_gradients(gradients: Any, length: Any) -> Any:
    """With none for the used length."""
    for gradient in (leaf for leaf in private.tree_leaves(gradients) if type(leaf) is Ragged):
        for size in (size for size in gradient.shape if type(size) is not int):
            torch._assert_async(torch.full((), size) == torch.full((), length))
    padded = trees.map_leaves(gradients, _padded)
    if isinstance(padded, Mapping):
        return padded
    return (*padded, None) if isinstance(padded, tuple | list) else (padded, None)


def _check_unchanged(inputs: list[torch.Tensor]) -> None:
    if any(private.version_of(tensor) for tensor in inputs):
        raise CaptureError("the program writes to an input")


def _padded(leaf: Any) -> Any:
    if type(leaf) is not Ragged:
        return leaf
    whole = torch.zeros(leaf.padding.padded.shape, dtype=leaf.dtype)
    _start_of(whole, leaf.shape).copy_(leaf)
    return whole


def _start_of(whole: torch.Tensor, shape: Any) -> torch.Tensor:
    for axis, size in enumerate(shape):
        whole = whole if type(size) is int else whole.narrow(axis, 0, size)
    return whole
