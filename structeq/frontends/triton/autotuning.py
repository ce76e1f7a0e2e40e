"""Triton's autotuner, with the choice made for it, and with or without the timing runs of a first call."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
import triton.testing
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from structeq.frontends.triton.compiling import Build
from structeq.frontends.triton.launcher import Compiled
from structeq.gpu.jitted import Tuner, kernel_in
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Meta
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.tracing.kernel_use import KernelUse, Tuning
from structeq.tracing.tunings import MAX_CONFIGURATIONS

_SKIPPED = (OutOfResources, CompileTimeAssertionFailure)  # by Triton's autotuner; any other error ends the call
_MAX_TIMED = 12  # configurations whose timing runs are followed
_PLAIN = (bool, int, float, str, type(None))


class _Candidate(NamedTuple):
    configuration: Any
    compiled: Compiled
    hook: object  # equal where two configurations' hooks do the same


class _Watched(collections.UserDict[str, Any]):
    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


Group = list[_Candidate]
"""Configurations that give one body the same arguments. They differ only in how it is laid out on the device."""


class Autotuning:
    def __init__(
        self, tuning: Tuning, seen: KernelUse, registered: Container[int], known: dict[object, list[Group]]
    ) -> None:
        """`known` has the groups that earlier traces of the program have found, by tuner and call."""
        self._tuning, self._seen, self._registered, self._known = tuning, seen, registered, known
        self._tuners: dict[str, Any] = {}
        self._winners: dict[tuple[str, str], Any] = {}  # configurations, by the tuner's name and its key
        self._others: Group = []
        self.elements_written = 0  # by the latest launch

    @property
    def other_builds(self) -> list[Build]:
        """Those that the running launch stands for, one for each number of warps."""
        builds = {own.compiled.build.options["num_warps"]: own.compiled.build for own in self._others}
        return list(builds.values())

    def run(self, tuner: Tuner, /, *args: Any, **kwargs: Any) -> Any:
        """The choice holds for every launch with the same key, even one for which pruning would drop it."""
        owner, configurations = tuner.owner, tuner.configurations(kwargs)
        if len(owner.configs) == 1:
            return tuner.launch(configurations[0], args, kwargs)
        is_registered = id(kernel_in(owner)) in self._registered
        groups = self._groups_of(owner, configurations[: 1 if is_registered else None], args, kwargs)
        if (key := (self._name_of(owner), _key_of(owner, kwargs))) not in self._winners:
            self._winners[key] = self._choice(owner, groups, args, kwargs)[0].configuration
        winner = self._winners[key]
        others = next((group[1:] for group in groups if group[0].configuration is winner), [])
        with patched(self, _others=others):
            return tuner.launch(winner, args, kwargs)

    def _choice(self, tuner: Any, groups: list[Group], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Group:
        name = self._name_of(tuner)
        if id(kernel_in(tuner)) not in self._registered:
            known = self._seen.configurations.get(name, [])
            self._seen.configurations[name] = max(_described(groups), known, key=len)
        leaves_traces = not getattr(tuner, "times_on_copies", False)
        self._seen.is_timed |= leaves_traces
        if self._tuning.times_first and leaves_traces:
            return self._time(tuner, groups[:_MAX_TIMED], args, kwargs)
        return groups[self._tuning.choices.get(name, 0) % len(groups)]

    def _groups_of(
        self, tuner: Any, configurations: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Group]:
        given = {name: value for name, value in (tuner.nargs | kwargs).items() if name != "grid"}
        key = tuner, _spelled(given, Meta.of), _spelled([(id(own), own.all_kwargs()) for own in configurations])
        if key not in self._known:
            candidates = [_candidate(tuner, own, args, kwargs) for own in configurations]
            self._known[key] = (_usable(_grouped(candidates)) if len(candidates) > 1 else []) or [candidates[:1]]
        return self._known[key]

    def _time(self, tuner: Any, groups: Sequence[Group], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Group:
        """Returns the winner: the one with no hook that writes least, and so leaves most of what the others wrote."""
        written = []
        for group in groups:
            self.elements_written = 0
            with patched(tuner, do_bench=_run_once), patched(triton.testing, do_bench=_run_once):
                tuner._bench(*args, config=group[0].configuration, **kwargs)
            written.append((group[0].configuration.pre_hook is not None, self.elements_written))
        winner = groups[written.index(min(written))]
        tuner.pre_hook(tuner.nargs | kwargs | winner[0].configuration.all_kwargs(), reset_only=True)
        if len(set(written)) > 2 or len({group[0].configuration.pre_hook for group in groups} - {None}) > 1:
            text = f"what timing {self._name_of(tuner)} leaves in memory matters most to the choice that writes least"
            self._seen.assumptions.append(Assumption(Topic.SURROUNDINGS, text))
        return winner

    def _name_of(self, tuner: Any) -> str:
        name: str = kernel_in(tuner).__name__
        while self._tuners.setdefault(name, tuner) is not tuner:
            name += "'"
        return name


def _run_once(launch: Callable[[], object], *settings: Any, quantiles: Any = None, **named: Any) -> Any:
    launch()
    return 1.0 if quantiles is None else [1.0] * len(quantiles)


def _candidate(tuner: Any, configuration: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Candidate:
    """Nothing is launched. A hook that sizes descriptors' blocks decides what is compiled, and runs on stand-ins."""
    given, chosen = tuner.nargs | kwargs, configuration.all_kwargs()
    descriptors = {name: value for name, value in given.items() if isinstance(value, TensorDescriptor)}
    hook = configuration.pre_hook and (configuration.pre_hook, repr(chosen))
    if descriptors and hook:
        with private.outside_modes():
            stand_ins = {name: _without_data(value) for name, value in given.items()}
            configuration.pre_hook(watched := _Watched(stand_ins | chosen))
        hook = configuration.pre_hook, repr({name: chosen[name] for name in chosen if name in watched.read})
        for name, descriptor in descriptors.items():
            given[name], stand_ins[name].base = stand_ins[name], descriptor.base
    positional, named = [given[name] for name in tuner.nargs], {name: given[name] for name in kwargs}
    return _Candidate(configuration, tuner.fn.run(*positional, **named | {"warmup": True}, **chosen), hook)


def _without_data(value: Any) -> Any:
    if isinstance(value, TensorDescriptor):
        value = copy.copy(value)
        value.base = _without_data(value.base)
    elif isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _grouped(candidates: Sequence[_Candidate]) -> list[Group]:
    groups: dict[tuple[str, Any], Group] = {}
    for candidate in candidates:
        groups.setdefault((_spelled(candidate.compiled.arguments), candidate.hook), []).append(candidate)
    return list(groups.values())


def _usable(groups: Sequence[Group]) -> list[Group]:
    """Without what cannot be loaded, and split where the kernel reads an option. Unchecked ones are not compiled."""
    usable: list[Group] = []
    for group in groups:
        if len(usable) >= MAX_CONFIGURATIONS:
            usable.append(group)
            continue
        by_body: dict[Any, Group] = {}
        for candidate in group:
            try:
                front = candidate.compiled.build.front if by_body else None
                if front not in by_body:
                    candidate.compiled.check_that_it_loads()
            except _SKIPPED:
                continue
            by_body.setdefault(candidate.compiled.build.front, []).append(candidate)
        usable += by_body.values()
    return usable


def _described(groups: Sequence[Group]) -> list[dict[str, Any]]:
    own = [group[0].configuration for group in groups]
    are_told_apart = len({repr(configuration.kwargs) for configuration in own}) == len(own)
    return [configuration.kwargs if are_told_apart else configuration.all_kwargs() for configuration in own]


def _key_of(tuner: Any, kwargs: dict[str, Any]) -> str:
    arguments = tuner.nargs | kwargs
    dtypes = [value.dtype for value in arguments.values() if isinstance(value, torch.Tensor)]
    return _spelled([arguments.get(name) for name in tuner.keys]) + repr(dtypes)


def _spelled(values: Any, of_a_tensor: Callable[[torch.Tensor], object] = id) -> str:
    def spelling(leaf: Any) -> object:
        if isinstance(leaf, TensorDescriptor):
            return _spelled(vars(leaf), of_a_tensor)
        if isinstance(leaf, torch.Tensor):
            return of_a_tensor(leaf)
        return leaf if type(leaf) in _PLAIN else id(leaf)

    leaves, structure = private.tree_flatten(values)
    return repr(([*map(spelling, leaves)], structure))
