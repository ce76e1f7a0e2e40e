"""One training step of a program: bind the variables, run forward and backward, and collect what is compared.

The same code drives tracing and eager runs, so that a counterexample is replayed on exactly what was captured.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from structeq.ir.graph import Meta, Variable
from structeq.ir.ways import AFTERWARDS, ORDINARY, Layout, Way, laid_out
from structeq.programs import forms, trees
from structeq.programs.program import Instance, running_users_code
from structeq.programs.signature import Signature, Tensors, convert, named_tensors
from structeq.runtime import settings
from structeq.runtime.questions import answered_true
from structeq.runtime.source import Phase

OTHER_FORWARDS = 3


class StepAgain(Exception):
    """The step has found that the program has another form. Its caller restores the program, and runs it again."""


class World(Protocol):
    """What differs between tracing and running."""

    def tensor_for(self, variable: Variable) -> torch.Tensor:
        """A new tensor that holds the variable's value."""

    def cotangent_for(self, variable: Variable) -> torch.Tensor:
        """Likewise, for the gradient that arrives at an output."""

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same value and strides in memory of its own, detached."""

    def placed(self, tensor: torch.Tensor, window: Meta, size: int) -> torch.Tensor:
        """A detached copy, seen through that window on `size` elements. The others are uninitialised.

        Along an axis of stride 0, it has the tensor's first element.
        """

    def storage_size(self, tensor: torch.Tensor) -> int: ...

    def aside(self) -> AbstractContextManager[None]:
        """What runs meanwhile is no part of the call that is compared."""

    def assign(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """Give a parameter or buffer its value for this step."""

    def enter(self, phase: Phase) -> None: ...

    def before_call(self) -> None:
        """Everything is bound, and the program is about to start."""

    def after_call(self) -> None:
        """The program has finished its forward and backward."""


@dataclass
class Outcome:
    outputs: dict[str, Any] = field(default_factory=dict)  # tensors and Python values
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)  # by the reference's names
    finals: Tensors = field(default_factory=dict)  # in the program's own layout, by its own names
    initials: Tensors = field(default_factory=dict)  # likewise
    misfits: dict[str, str] = field(default_factory=dict)  # gradients of the wrong shape or type, in words
    kept: Tensors = field(default_factory=dict)  # the very parameters and buffers that the program has afterwards
    given: Tensors = field(default_factory=dict)  # the very tensors that the program worked on
    returned: dict[str, Any] = field(default_factory=dict)  # the very objects that the program handed back
    has_backward: bool = True
    unexpected_gradients: list[str] = field(default_factory=list)  # these require grad in production only
    settings_left: list[str] = field(default_factory=list)  # that the call changes, and does not put back
    left_out: set[str] = field(default_factory=set)  # variables for which a backward gives None, on some way to them


def run_step(
    instance: Instance, signature: Signature, world: World, way: Way = ORDINARY, earlier: Outcome | None = None
) -> Outcome:
    """`earlier` is the outcome of the call before."""
    if instance.program.role in signature.unrelated_backwards:
        instance.form = "autograd"
    with ExitStack() as stack:
        stack.enter_context(forms.anomalies_ignored())
        if way.question:
            stack.enter_context(answered_true(way.question, instance.namespaces()))
        return _Step(instance, signature, world, way, earlier.given if earlier and way.reuses_tensors else {}).run()


def with_layout(world: World, cotangent: torch.Tensor, layout: Layout) -> torch.Tensor:
    if layout == "contiguous" or cotangent.numel() <= 1:
        return cotangent
    return world.placed(cotangent, *laid_out(Meta.of(cotangent), layout))


class _Step:
    def __init__(self, instance: Instance, signature: Signature, world: World, way: Way, reused: Tensors) -> None:
        self.instance, self.signature, self.world, self.way, self._reused = instance, signature, world, way, reused
        self.role = instance.program.role
        self.has_backward = way.has_gradients and not signature.forward_only
        self.outcome = Outcome()

    def run(self) -> Outcome:
        world, instance = self.world, self.instance
        instance.begin(world, self.way)
        if self.way.other_forward == "before":
            self._run_other_forwards()
        world.enter("convert")
        sources = {v: self._source(v) for v in self.signature.variables}
        with torch.enable_grad():
            arguments, state = convert(instance, self.signature, sources)
        converted = named_tensors(arguments, state)
        self.arguments = self._own_arguments(arguments, self._reused)
        self.tensors = self.outcome.given = named_tensors(self.arguments, instance.load(state, world.assign))
        self._given_leaves = trees.argument_leaves(self.arguments)
        self._inputs, known_state = named_tensors(self.arguments, {}), set(instance.state())
        self.outcome.initials = {name: world.copy(tensor) for name, tensor in self.tensors.items()}

        with self._trained_as(converted):
            world.before_call()
            world.enter("forward")
            by_form = {"autograd": self._run_autograd, "explicit": self._run_explicit, "loss": self._run_loss}
            gradients = by_form[instance.form]()
        world.enter("convert")
        instance.finish()
        current = named_tensors(self.arguments, instance.state())  # the program may have rebound some
        self.outcome.finals = {name: world.copy(current.get(name, t)) for name, t in self.tensors.items()}
        self.outcome.kept = {name: tensor for name, tensor in current.items() if name not in self._inputs}
        self._publish_leftovers(known_state)
        world.after_call()

        if self.has_backward:
            self._pull_back(gradients, converted, sources)
        return self.outcome

    def _source(self, variable: Variable) -> torch.Tensor:
        tensor = self.world.tensor_for(variable)
        placed = self.world.placed(tensor, *variable.storage) if any(variable.margins) else tensor
        return placed.requires_grad_(self.way.requires_grad(variable))

    def _own_arguments(self, arguments: dict[str, Any], reused: Tensors) -> dict[str, Any]:
        def own(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if name in reused and Meta.of(reused[name]) == Meta.of(leaf) and not Meta.of(leaf).is_expanded:
                self.world.assign(reused[name], leaf.detach())
                return reused[name]
            return self.world.placed(leaf, Meta.of(leaf), self.world.storage_size(leaf)).requires_grad_(
                leaf.requires_grad
            )

        return {name: trees.map_named_leaves(tree, name, own) for name, tree in arguments.items()}

    @contextmanager
    def _trained_as(self, converted: Tensors) -> Iterator[None]:
        """Thaw or freeze the program's own parameters, where this way of calling does so to the reference's."""
        changed = {
            id(tensor): tensor
            for name, tensor in self.tensors.items()
            if tensor.requires_grad != converted[name].requires_grad
            and (self.way.frozen if tensor.requires_grad else self.way.differentiated)
        }
        with ExitStack() as stack:
            for tensor in changed.values():
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(not tensor.requires_grad)
            yield

    def _run_other_forwards(self) -> None:
        """On other inputs and the same weights. Their results are kept, as they would be for their backwards."""
        signature, world = self.signature, self.world
        world.enter("convert")
        sources = {
            v: self._source(signature.of_the_other_forward(v) if v.kind == "input" else v) for v in signature.variables
        }
        with world.aside():
            with torch.enable_grad():
                arguments, state = convert(self.instance, signature, sources)
            if self.way.other_forward == "before":
                self.instance.load(state, world.assign)
            copies = [self._own_arguments(arguments, {}) for _ in range(OTHER_FORWARDS)]
            world.enter("forward")
            with torch.set_grad_enabled(self.instance.form == "autograd"):
                self._pending = [self.instance.call(own) for own in copies]

    def _publish_leftovers(self, known_state: set[str]) -> None:
        """What the call added to its arguments or its state, or changed there beside tensors, counts as an output."""
        before, after = self._given_leaves, trees.argument_leaves(self.arguments)
        leftovers: dict[str, Any] = {name: "removed" for name in before if name not in after}
        for name, leaf in after.items():
            is_a_final = name in self._inputs and isinstance(leaf, torch.Tensor)
            if not is_a_final and (name not in before or leaf is not before[name]):
                leftovers[name] = leaf
        state = self.instance.state()
        if self.role == "reference":
            self.signature.new_state |= state.keys() - known_state
        leftovers |= {name: state[name] for name in sorted(self.signature.new_state) if name in state}
        for name, leaf in leftovers.items():
            value = forms.named_outputs(leaf)["output"]
            self.outcome.outputs[name + AFTERWARDS] = self.world.copy(value) if torch.is_tensor(value) else value

    def _call(self) -> Any:
        before = settings.of_a_caller()
        returned = self.instance.call(self.arguments)
        self.outcome.settings_left = [name for name, value in settings.of_a_caller().items() if value != before[name]]
        if self.instance.backward_may_be_unrelated and self._are_outputs_alone(returned):
            self.signature.unrelated_backwards.add(self.role)
            raise StepAgain
        if self.instance.form != "autograd":
            returned, self.instance.has_returned_a_pair = forms.as_pair(self.instance, returned), True
        self.outcome.returned = forms.named_outputs(returned if self.instance.form == "autograd" else returned[0])
        return returned

    def _are_outputs_alone(self, returned: Any) -> bool:
        """As opposed to the pair of outputs and `saved`."""
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            return True
        if self.role == "reference" or self.instance.program.hooks.convert_outputs:
            return False
        return list(forms.named_outputs(returned)) == self.signature.outputs

    def _publish(self, outputs: Any) -> dict[str, Any]:
        """Note the outputs in the reference's layout, before the backward can overwrite them."""
        if hook := self.instance.program.hooks.convert_outputs:
            self.world.enter("convert")
            with running_users_code("convert_outputs"), torch.enable_grad():
                outputs = hook(outputs)
        named = forms.named_outputs(outputs)
        if self.role == "reference" and not self.signature.outputs:
            self.signature.outputs += named
        self.outcome.outputs = {
            name: self.world.copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for name, leaf in named.items()
        }
        return named

    def _cotangents(self, outputs: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self.way.other_forward == "after":
            self._run_other_forwards()
        self.world.enter("backward")
        cotangents = self.signature.cotangents_in(self.way)
        if self.signature.loss_only:
            outputs = dict(list(outputs.items())[:1])
        pairs = []
        for name, output in outputs.items():
            if not isinstance(output, torch.Tensor) or not output.requires_grad:
                continue
            if self.role == "reference" and name not in cotangents:
                new = Variable(f"{name}.grad", "cotangent", Meta.contiguous(output.shape, output.dtype))
                cotangents[name] = self.signature.cotangents.get(name, new)
            variable = cotangents.get(name)
            if variable and variable.meta.shape == output.shape:
                if name not in self.way.absent:
                    pairs.append((output, with_layout(self.world, self.world.cotangent_for(variable), self.way.layout)))
            elif self.instance.form == "autograd":
                self.outcome.unexpected_gradients.append(name)
        return pairs

    def _run_autograd(self) -> dict[str, Any]:
        trained = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad and tensor.is_leaf}
        earlier = self._earlier_gradients(trained) if self.way.accumulates else {}
        with torch.set_grad_enabled(self.way.has_gradients):
            outputs = self._publish(self._call())
        if not self.has_backward:
            return {}
        pairs = self._cotangents(outputs)
        self.outcome.has_backward = bool(pairs)
        starved = forms.leaves_given_none([output for output, _ in pairs]) if self.way.differentiated else []
        if self.way.repeats_backward:
            forms.differentiate(self.instance, [(out, self.world.copy(c)) for out, c in pairs], retains_graph=True)
            for tensor in trained.values():
                tensor.grad = None
        forms.differentiate(self.instance, pairs)
        self.outcome.left_out = {name for name, tensor in trained.items() if any(tensor is leaf for leaf in starved)}
        self.world.enter("convert")
        gradients = {name: t.grad for name, t in self.tensors.items() if t.requires_grad and t.is_leaf}
        for name, total in gradients.items():
            if (before := earlier.get(id(self.tensors[name]))) is not None:
                gradients[name] = -before if total is None else total - before
        return gradients

    def _earlier_gradients(self, trained: Tensors) -> dict[int, torch.Tensor]:
        """Put one into each tensor's `grad`, and return them by the tensors' ids."""
        earlier = {}
        for name, tensor in trained.items():
            variable = self.signature.earlier_gradient(name, Meta.contiguous(tensor.shape, tensor.dtype))
            earlier[id(tensor)], tensor.grad = self.world.tensor_for(variable), self.world.tensor_for(variable)
        return earlier

    def _run_explicit(self) -> dict[str, Any]:
        with torch.no_grad():
            outputs, saved = self._call()
        outputs = trees.map_leaves(outputs, self._differentiable_copy)
        published = self._publish(outputs)
        if not self.has_backward:
            return {}
        pairs = self._cotangents(published)
        if not pairs:
            return {}
        floats = {name: t for name, t in forms.named_outputs(outputs).items() if getattr(t, "requires_grad", False)}
        self.world.enter("convert")
        found = torch.autograd.grad([o for o, _ in pairs], [*floats.values()], [c for _, c in pairs], allow_unused=True)
        cotangents = {name: c if c is None else self.world.copy(c.contiguous()) for name, c in zip(floats, found)}
        self.world.enter("backward")
        gradients = self.instance.call_backward(saved, floats, cotangents)
        return forms.named_gradients(self.instance, gradients, self.arguments, self.tensors)

    def _differentiable_copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self.world.copy(leaf).requires_grad_(leaf.is_floating_point() or leaf.is_complex())

    def _run_loss(self) -> dict[str, Any]:
        with torch.no_grad():
            outputs, gradients = self._call()
        self._publish(outputs)
        return forms.named_gradients(self.instance, gradients, self.arguments, self.tensors)

    def _pull_back(self, gradients: dict[str, Any], converted: Tensors, sources: dict[Variable, Any]) -> None:
        """Express the program's gradients as gradients of the reference's variables."""
        usable, sources_by_id = {}, {id(tensor): variable for variable, tensor in sources.items()}
        starved = forms.leaves_behind([converted[name] for name in self.outcome.left_out])
        self.outcome.left_out = {sources_by_id[id(leaf)].name for leaf in starved if id(leaf) in sources_by_id}
        for name, gradient in gradients.items():
            if gradient is not None and not converted[name].requires_grad and self.instance.form == "autograd":
                self.outcome.unexpected_gradients.append(name)
            if gradient is not None and converted[name].requires_grad:
                self.outcome.returned[f"{name}.grad"] = gradient
                if misfit := _misfit(gradient, self.tensors[name]):
                    self.outcome.misfits[f"{name}.grad"] = misfit
                else:
                    usable[name] = gradient.detach()
        direct = self._direct_names(converted, sources)
        through = {name: gradient for name, gradient in usable.items() if name not in direct}
        if self.instance.program.hooks.convert_state_dict:  # a tied tensor's gradient counts once
            through = dict({id(self.tensors[name]): (name, g) for name, g in through.items()}.values())
        if through:
            torch.autograd.backward([converted[name] for name in through], list(through.values()))
        by_tensor = {id(self.tensors[name]): gradient for name, gradient in usable.items()}
        own_name = {theirs: own for own, theirs in direct.items()}
        for name, variable in self.signature.named_variables.items():
            if self.way.requires_grad(variable):
                gradient = by_tensor.get(id(self.tensors[own_name[name]])) if name in own_name else None
                self.outcome.gradients[name] = sources[variable].grad if gradient is None else gradient
        for name, variable in self.signature.named_variables.items():
            if self.way.requires_grad(variable) and name not in own_name and variable.name in own_name:
                self.outcome.gradients[name] = self.outcome.gradients[variable.name]

    def _direct_names(self, converted: Tensors, sources: dict[Variable, Any]) -> dict[str, str]:
        """The reference's name for each of the program's tensors that no hook stands between."""
        hooks = self.instance.program.hooks
        variable_of = {id(tensor): variable for variable, tensor in sources.items()}
        inputs = self._inputs
        direct = {} if hooks.convert_inputs else {name: variable_of[id(converted[name])].name for name in inputs}
        if not hooks.convert_state_dict:
            names = {name.removeprefix("self."): name for name in self.signature.named_variables}
            pairing = self.signature.pairing if self.role == "production" else {}
            for name in converted.keys() - inputs.keys():
                own = name.removeprefix("self.")
                if self.role == "reference" or own not in self.signature.moves:
                    direct[name] = names[pairing.get(own, own)]
        return direct


def _misfit(gradient: torch.Tensor, tensor: torch.Tensor) -> str | None:
    if gradient.shape != tensor.shape:
        return f"has shape {list(gradient.shape)}, where {list(tensor.shape)} is expected"
    if torch.promote_types(gradient.dtype, tensor.dtype) != gradient.dtype:
        return f"is {gradient.dtype}, which is narrower than the {tensor.dtype} that is expected"
    return None
