"""All ranks together, as one program with an explicit backward that takes and returns whole tensors."""

from __future__ import annotations

import abc
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from structeq.errors import CaptureError, Fault, LoadError
from structeq.frontends.distributed import dtensors
from structeq.ir.graph import Meta, Variable
from structeq.ir.mesh import Alike, Placements, Ranks, name_ranks, reduced
from structeq.ir.ways import Way
from structeq.programs import forms, trees
from structeq.programs.program import Instance, Program
from structeq.programs.ranks import local_part
from structeq.programs.signature import Tensors, named_tensors
from structeq.programs.snapshot import Snapshot
from structeq.programs.step import World, with_layout
from structeq.runtime.source import Site

T = TypeVar("T")


@dataclass
class RankProgram:
    number: int
    instance: Instance
    generator: torch.Tensor | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    initials: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    saved: Any = None

    @property
    def tensors(self) -> Tensors:
        return named_tensors(self.arguments, self.instance.state())

    def reshard(self) -> None:
        """As before a state dict is saved or loaded. After a forward alone, `fully_shard` may hold whole weights."""
        for module in (inner for outer in self.instance.modules() for inner in outer.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextmanager
    def own_generator(self) -> Iterator[None]:
        if self.generator is not None:
            torch.set_rng_state(self.generator)
        try:
            yield
        finally:
            self.generator = torch.get_rng_state()


class Job(Instance, abc.ABC):
    def __init__(self, program: Program, instances: Sequence[Instance], alike: Alike | None = None) -> None:
        assert program.mesh is not None
        _refuse_the_first_fsdp(instances[0])
        self._mesh, self._alike = program.mesh, alike
        self._ranks = [RankProgram(*rank) for rank in zip(program.mesh.traced, instances, strict=True)]
        is_loss = instances[0].form == "loss"
        entries = {"forward_backward": self._forward_backward} if is_loss else {"forward": self._forward}
        super().__init__(program, types.SimpleNamespace(**entries))
        self.form = "loss" if is_loss else "explicit"
        self._parts: dict[tuple[str, Ranks], Variable] = {}
        self._used_keys: set[str | None] = set()
        self._state = self._whole_state()
        self._bound: Tensors = {}  # the state that the reference gives values for
        self._wholes: Tensors = {}

    # What differs between tracing and running.

    @abc.abstractmethod
    def _reset(self) -> None:
        """A forward is about to start."""

    @abc.abstractmethod
    def _on_each_rank(self, work: Callable[[RankProgram], T]) -> list[T]:
        """Do the work as each rank, without gradients."""

    @abc.abstractmethod
    def _present_value(self, tensor: torch.Tensor) -> Any: ...

    @abc.abstractmethod
    def _write_back(self, name: str, whole: torch.Tensor, pieces: Sequence[torch.Tensor | None]) -> None:
        """Update the whole tensor, if any piece has changed."""

    @abc.abstractmethod
    def _first_replica(self, wholes: dict[Ranks, torch.Tensor]) -> torch.Tensor: ...

    def _check_readable(self, part: torch.Tensor) -> None:
        """Raise if a collective may still write to it."""

    # As an `Instance`.

    def begin(self, world: World, way: Way) -> None:
        self._world, self._way = world, way

    @property
    def function(self) -> Callable[..., Any]:
        return self._ranks[0].instance.function

    @property
    def uses_autograd(self) -> bool:
        return self._ranks[0].instance.uses_autograd

    def state(self) -> Tensors:
        return self._state

    def modules(self) -> list[torch.nn.Module]:
        return [module for rank in self._ranks for module in rank.instance.modules()]

    def targets(self) -> dict[str, Any]:
        return {f"rank {rank.number}": rank.instance.target for rank in self._ranks}

    def namespaces(self) -> list[dict[str, Any]]:
        return [namespace for rank in self._ranks for namespace in rank.instance.namespaces()]

    def snapshot(self) -> Snapshot:
        return Snapshot({f"{name} on rank {r.number}": root for r in self._ranks for name, root in r.instance.roots()})

    def tensors_for(self, names: Collection[str]) -> list[torch.Tensor]:
        return [tensor for rank in self._ranks for tensor in rank.instance.tensors_for(names)]

    def load(self, state: Tensors, assign: Callable[[torch.Tensor, torch.Tensor], None]) -> Tensors:
        self._bound = super().load(state, assign)
        return self._bound

    def call_backward(self, saved: Any, outputs: Tensors, cotangents: Mapping[str, torch.Tensor | None]) -> Any:
        def backward(rank: RankProgram) -> Tensors:
            own = forms.named_outputs(rank.outputs)
            pieces = {
                name: None if whole is None else self._piece(whole, self._placements(name, own[name]), rank)
                for name, whole in cotangents.items()
                if own.get(name) is not None
            }
            self._world.enter("backward")
            return self._backward(rank, own, pieces)

        return self._gathered(self._on_each_rank(backward))

    def finish(self) -> None:
        """Write back what the ranks changed."""
        if any(isinstance(inner, FSDPModule) for outer in self.modules() for inner in outer.modules()):
            self._on_each_rank(RankProgram.reshard)
        tensors = [rank.tensors for rank in self._ranks]
        for name, whole in self._wholes.items():
            self._write_back(name, whole, [own.get(name) for own in tensors])
        states = [rank.generator for rank in self._ranks if rank.generator is not None]
        if any(state.tolist() != states[0].tolist() for state in states):
            raise CaptureError("the ranks leave the random generator in different states", fix="seed them alike")
        torch.set_rng_state(states[0])

    # Running one rank.

    def _start(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._reset()
        wholes = dict(zip(self.argument_names(len(arguments)), arguments)) | keywords
        self._wholes = named_tensors(wholes, self._bound)
        for rank in self._ranks:
            rank.generator = torch.get_rng_state()

        def forward(rank: RankProgram) -> None:
            self._bind(rank, wholes)
            self._world.enter("forward")
            with torch.set_grad_enabled(rank.instance.form == "autograd" and self._way.has_gradients):
                returned = rank.instance.call(rank.arguments)
            is_pair = rank.instance.form != "autograd"
            rank.outputs, rank.saved = forms.as_pair(rank.instance, returned) if is_pair else (returned, None)

        self._on_each_rank(forward)

    def _bind(self, rank: RankProgram, wholes: dict[str, Any]) -> None:
        def own(name: str, whole: Any) -> Any:
            if not isinstance(whole, torch.Tensor):
                return whole
            return self._input(name, whole, self._placements(name), rank).requires_grad_(whole.requires_grad)

        rank.arguments = {name: trees.map_named_leaves(tree, name, own) for name, tree in wholes.items()}
        for name, tensor in rank.instance.state().items():
            if name in self._bound:
                piece = self._input(name, self._state[name], self._placements(name, tensor), rank)
                if piece.shape != local_part(tensor).shape:
                    shapes = f"{list(local_part(tensor).shape)}, and its shard {list(piece.shape)}"
                    raise LoadError(f"on rank {rank.number}, {name} has shape {shapes}", fix="cut it as DTensor does")
                self._world.assign(local_part(tensor), piece)
                tensor.grad = None
        rank.initials = {name: self._present_value(tensor) for name, tensor in rank.tensors.items()}

    def _forward(self, *arguments: Any, **keywords: Any) -> tuple[Any, None]:
        self._start(arguments, keywords)
        holders = [rank for rank in self._ranks if rank.outputs is not None] or self._ranks
        leaves = [forms.named_outputs(rank.outputs) for rank in self._ranks]
        names = forms.named_outputs(holders[0].outputs).keys()
        if any(forms.named_outputs(rank.outputs).keys() != names for rank in holders):
            raise Fault("the ranks return outputs of different structures", self._definition())
        for name in names:
            are_held = [own.get(name) is not None for own in leaves]
            if not self._mesh.is_for_whole_stages(are_held, self._mesh.placements_of(name)):
                raise Fault(f"some ranks return None for {name}, which is not declared HeldByStage", self._definition())
        wholes = iter([self._whole(name, [own.get(name) for own in leaves]) for name in names])
        outputs = trees.map_leaves(holders[0].outputs, lambda _: next(wholes))
        return outputs, None

    def _forward_backward(self, *arguments: Any, **keywords: Any) -> tuple[Any, Tensors]:
        outputs, _ = self._forward(*arguments, **keywords)
        named = [forms.named_gradients(r.instance, r.saved, r.arguments, r.tensors) for r in self._ranks]
        return outputs, self._gathered(named)

    def _backward(self, rank: RankProgram, outputs: dict[str, Any], pieces: dict[str, torch.Tensor | None]) -> Tensors:
        instance = rank.instance
        if instance.form == "explicit":
            gradients = instance.call_backward(rank.saved, {name: outputs[name] for name in pieces}, pieces)
            return forms.named_gradients(instance, gradients, rank.arguments, rank.tensors)
        live = {name: piece for name, piece in pieces.items() if piece is not None and outputs[name].requires_grad}
        if self.program.hooks.convert_outputs is None:  # or else it decides how the gradients arrive
            plain = [name for name in live if local_part(outputs[name]) is outputs[name]]
            self._world.enter("convert")
            live |= {name: with_layout(self._world, live[name], self._way.layout) for name in plain}
            self._world.enter("backward")
        forms.differentiate(instance, [(outputs[n], dtensors.gradient_for(outputs[n], live[n])) for n in live])
        return {name: t.grad for name, t in rank.tensors.items() if t.is_leaf and t.grad is not None}

    # Between whole tensors and pieces.

    def _placements(
        self, name: str, tensor: torch.Tensor | None = None, holder: RankProgram | None = None
    ) -> Placements:
        """Without a `holder`, the rank that has the tensor is the active one."""
        self._used_keys |= {self._mesh.key_for(name), self._mesh.key_for(f"{name}.grad")}
        declared = self._mesh.placements_of(name)
        if tensor is None:
            self._mesh.met[name] = declared
            return declared
        with holder.instance.program.environment() if holder and local_part(tensor) is not tensor else nullcontext():
            self._mesh.met[name] = dtensors.placements_of(tensor, declared, self._mesh)
        return self._mesh.met[name]

    def check_keys(self) -> None:
        """A misspelt key would silently leave its tensor replicated. One for a layer that is not there is harmless."""
        patterns = {_without_numbers(key) for key in self._used_keys if key}
        for key in self._mesh.declared:
            if _without_numbers(key) not in patterns:
                names = ", ".join([*self._wholes, "output"][:8])
                raise LoadError(
                    f"PLACEMENTS names {key!r}, which production does not have", fix=f"use its names: {names}"
                )

    def _piece(self, whole: torch.Tensor, placements: Placements, rank: RankProgram) -> torch.Tensor:
        if any(p.kind == "shard" and not -whole.dim() <= p.dim < whole.dim() for p in placements):
            raise LoadError(f"PLACEMENTS shards a {Meta.of(whole)} along a dimension that it does not have")
        piece = self._mesh.piece(whole.detach(), placements, rank.number, self._alike)
        return self._world.copy(piece if piece.shape == whole.shape else piece.contiguous())

    def _input(self, name: str, whole: torch.Tensor, placements: Placements, rank: RankProgram) -> torch.Tensor:
        """Where an input is partial, the parts of all ranks but the first are free, and the first has the rest."""
        position, path = self._mesh.coordinates[rank.number], tuple[int, ...]()
        for placement, (axis, ways), own in zip(placements, self._mesh.axes.items(), position):
            if placement.kind == "partial" and axis in self._mesh.alike:
                self._mesh.questions.add(self._mesh.peers(0, [axis]))  # the first rank's part is unlike the others
            elif placement.kind == "partial" and ways > 1:
                if placement.reduction not in ("sum", "avg") or not whole.is_floating_point():
                    raise LoadError(f"{name} is a partial input, so it must be a float, and a sum or an average")
                free = [self._free_part(name, (*path, other), whole) for other in range(1, ways)]
                total = whole * ways if placement.reduction == "avg" else whole
                whole, path = free[own - 1] if own else total - reduced(free, "sum"), (*path, own)
        return self._piece(whole, placements, rank)

    def _free_part(self, name: str, path: Ranks, whole: torch.Tensor) -> torch.Tensor:
        meta = Meta.contiguous(whole.shape, whole.dtype)
        variable = Variable(f"{name} (part {'.'.join(map(str, path))})", "input", meta)
        return self._world.tensor_for(self._parts.setdefault((name, path), variable))

    def _whole(self, name: str, given: Sequence[Any]) -> Any:
        """The ranks of other stages give None."""
        pieces = [piece for piece in given if piece is not None] or [None]
        if not all(isinstance(piece, torch.Tensor) for piece in pieces):
            if any(repr(piece) != repr(pieces[0]) for piece in pieces):
                raise Fault(f"the ranks return different kinds of value for {name}", self._definition())
            return pieces[0]
        parts = [None if piece is None else local_part(piece).detach() for piece in given]
        for part in (part for part in parts if part is not None):
            self._check_readable(part)
        holder = next(rank for rank, part in zip(self._ranks, parts) if part is not None)
        try:
            wholes = self._mesh.wholes(parts, self._placements(name, pieces[0], holder), self._alike)
        except (RuntimeError, IndexError):
            wholes = {}
        if len({(whole.shape, whole.dtype) for whole in wholes.values()}) != 1:
            metas = {
                rank.number: "nothing" if part is None else str(Meta.of(part)) for rank, part in zip(self._ranks, parts)
            }
            kinds = itertools.groupby(metas, metas.__getitem__)
            held = ", ".join(f"{meta} on {name_ranks(numbers)}" for meta, numbers in kinds)
            raise Fault(f"the pieces of {name} do not fit its placement: {held}", self._definition())
        shape = next(iter(wholes.values())).shape
        if claims := [p.shape for p in pieces if dtensors.spans(p, self._mesh) and p.shape != shape]:
            problem = f"{name} is a DTensor that claims shape {list(claims[0])}, but its pieces make {list(shape)}"
            raise Fault(problem, self._definition())
        return self._first_replica(wholes)

    def _gathered(self, gradients: Sequence[Tensors]) -> Tensors:
        wholes, tensors = {}, [rank.tensors for rank in self._ranks]
        for name in dict.fromkeys(name for own in gradients for name in own):
            model = next(own[name] for own in gradients if name in own)
            pieces, placements = [own.get(name) for own in gradients], self._mesh.placements_of(f"{name}.grad")
            if not self._mesh.is_for_whole_stages([piece is not None for piece in pieces], placements):
                pieces = [
                    _no_gradient(model, own[name]) if piece is None and name in own else piece
                    for piece, own in zip(pieces, tensors)
                ]
            wholes[name] = self._whole(f"{name}.grad", pieces)
        return wholes

    def _whole_state(self) -> Tensors:
        states, wholes = [rank.instance.state() for rank in self._ranks], dict[int, torch.Tensor]()
        firsts = {name: tensor for state in reversed(states) for name, tensor in state.items()}
        firsts = {name: firsts[name] for state in states for name in state}
        for name, tensor in firsts.items():
            if id(tensor) not in wholes:
                whole = self._whole(name, [state.get(name) for state in states])
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                wholes[id(tensor)] = torch.nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
        return {name: wholes[id(tensor)] for name, tensor in firsts.items()}

    def _definition(self) -> Site:
        return forms.definition_site(self)


def _no_gradient(anothers: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """With uneven shards, a rank's tensor has another shape than its neighbour's gradient."""
    is_alike = anothers.dim() == tensor.dim() and local_part(anothers) is anothers
    return anothers.new_zeros(tensor.shape) if is_alike else torch.zeros_like(anothers)


def _refuse_the_first_fsdp(instance: Instance) -> None:
    """It swaps its parameters' memory by hand, where the dispatcher does not see it."""
    if any(isinstance(inner, FullyShardedDataParallel) for outer in instance.modules() for inner in outer.modules()):
        raise LoadError("production uses FullyShardedDataParallel, which cannot be captured", fix="use fully_shard")


def _without_numbers(key: str) -> str:
    return "".join(character for character in key if not character.isdigit())
