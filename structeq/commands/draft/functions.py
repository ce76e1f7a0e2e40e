"""Gathering a draft's lines into a forward and a backward function for each class of module."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from torch import nn

from structeq.commands.draft.lines import (
    Call,
    Line,
    indented,
    laid_out,
    local_names,
    reads_of,
    with_path_replaced,
    wrapped,
    writes_of,
)
from structeq.commands.draft.loops import rolled
from structeq.commands.draft.names import RESERVED, Identifiers

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Outline:
    """The two passes, in which a module's lines give way to a call, from the innermost modules outwards."""

    def __init__(
        self,
        forward: list[Line],
        backward: list[Line],
        given: Collection[str],
        common: list[str],
        namespace: Identifiers,
    ) -> None:
        """`given` are the names that the passes receive. The `common` ones come last among a function's arguments."""
        self._common = common
        self.forward, self.backward, self._namespace = forward, backward, namespace
        self._variables = {*given, *writes_of([*forward, *backward])}
        self._names: dict[str, str] = {}  # of the functions, by what they do
        self._definitions: dict[str, list[str]] = {}
        self._stores: dict[str, str] = {}  # for each list of modules, the dict of what its members save

    @property
    def definitions(self) -> list[list[str]]:
        return list(self._definitions.values())

    def gather(self, modules: Mapping[str, nn.Module], paths: Mapping[str, str]) -> None:
        """`paths` says how the draft reaches each module that has state."""
        for path in sorted(modules, key=lambda path: -path.count(".")):
            own = [line for line in self.forward if _lies_in(line.owner, path)]
            if path and own and _deserves_functions(path, modules[path], len(own)):
                self._gather(path, type(modules[path]).__name__, paths.get(path))
        self.forward, self.backward = (
            rolled(own, [*self.forward, *self.backward]) for own in (self.forward, self.backward)
        )

    def _gather(self, path: str, title: str, code: str | None) -> None:
        first, second = (_set_apart(lines, path) for lines in (self.forward, self.backward))
        if first is None or second is None:
            return
        everything = [*self.forward, *self.backward]
        needed = set(reads_of([*first[0], *first[2], *second[0], *second[2]]))
        forward, backward = (rolled(lines, everything) for lines in (first[1], second[1]))
        if code:
            forward, backward = (
                [line.with_text(with_path_replaced(line.text, code, "module")) for line in lines]
                for lines in (forward, backward)
            )
        inputs, later_inputs = self._inputs_of(forward), self._inputs_of(backward)
        at_hand = {*inputs, *writes_of(forward)} - {"module", "self"}
        saved = [name for name in later_inputs if name in at_hand]
        later_inputs = [name for name in later_inputs if name not in at_hand]
        outputs, gradients = ([name for name in writes_of(lines) if name in needed] for lines in (forward, backward))
        written = [*inputs, *writes_of(forward), *later_inputs, *writes_of(backward)]
        names = local_names((name for name in written if name not in RESERVED), Identifiers(RESERVED)) | {
            "self": "model"
        }
        stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", title).lower()
        parent, handle = path.rpartition(".")[0], self._handle(path, first[0]) if saved else None

        def call(role: str, body: list[Line], parameters: list[str], results: list[str]) -> Line:
            function = self._define(f"{stem}_{role}", parameters, body, results, saved, names)
            swaps = {"module": code or "", "saved": handle or ""}
            arguments, targets = ([swaps.get(name, name) for name in own] for own in (parameters, results))
            text = f"{', '.join(targets)} = " * bool(targets) + f"{function}({', '.join(arguments)})"
            member = re.fullmatch(r"(.*)\[(\d+)\]", code or "")
            details = Call(function, member[1], int(member[2]), parameters, results) if member else None
            return Line(text, parent, "", any(line.draws for line in body), details)

        kept = ["saved"] if saved else []
        self.forward = [*first[0], call("forward", forward, inputs, [*outputs, *kept]), *first[2]]
        if backward:
            parameters = sorted([*kept, *later_inputs], key=lambda name: name != "module")
            self.backward = [*second[0], call("backward", backward, parameters, gradients), *second[2]]

    def _inputs_of(self, lines: list[Line]) -> list[str]:
        own = set(writes_of(lines))
        inputs = [name for name in reads_of(lines) if name == "module" or (name in self._variables and name not in own)]
        return sorted(
            inputs, key=lambda name: (name != "module", self._common.index(name) if name in self._common else -1)
        )

    def _handle(self, path: str, earlier: list[Line]) -> str:
        """Where the caller keeps what the module saves. Adds to `earlier` the line that makes room for it."""
        owner, _, last = path.rpartition(".")
        if not last.isdigit():
            self._variables.add(name := self._namespace.fresh(f"saved_{last}"))
            return name
        if owner not in self._stores:
            self._stores[owner] = self._namespace.fresh(f"saved_{owner.rpartition('.')[2] or 'layers'}")
            self._variables.add(self._stores[owner])
            place = next((n for n, line in enumerate(earlier) if owner and _lies_in(line.owner, owner)), len(earlier))
            earlier.insert(place if owner else 0, Line(f"{self._stores[owner]} = {{}}", owner, ""))
        return f"{self._stores[owner]}[{last}]"

    def _define(
        self,
        wish: str,
        parameters: list[str],
        body: list[Line],
        results: list[str],
        saved: list[str],
        names: dict[str, str],
    ) -> str:
        """Returns the function's name. One that does what an earlier one does takes its place."""

        def spelled(names: Mapping[str, str]) -> list[Line]:
            own_parameters, own_results, own_saved = (
                [names.get(n, n) for n in own] for own in (parameters, results, saved)
            )
            return [
                Line(f"({', '.join(own_parameters)})"),
                *[Line(wrapped("", own_saved, " = saved"))] * ("saved" in parameters),
                *(line.renamed(names) for line in body),
                *[Line(wrapped("saved = ", own_saved), comment="")] * ("saved" in results),
                *[Line(f"return {', '.join(own_results)}")] * bool(results),
            ]

        order = dict.fromkeys([*parameters, *saved, *writes_of(body)])
        numbered = {name: f"v{number}" for number, name in enumerate(order) if name not in RESERVED}
        meaning = "\n".join([wish, *(line.text for line in spelled(numbered))])
        if meaning not in self._names:
            self._names[meaning] = self._namespace.fresh(wish)
        name, (header, *lines) = self._names[meaning], spelled(names)
        self._definitions[name] = [f"def {name}{header.text}:", *indented(laid_out(lines))]
        return name


def _lies_in(owner: str, path: str) -> bool:
    return owner == path or owner.startswith(f"{path}.")


def _deserves_functions(path: str, module: nn.Module, length: int) -> bool:
    if next(module.children(), None) is not None:
        return not isinstance(module, _CONTAINERS) or path.rpartition(".")[2].isdigit()
    return length > 1 and not type(module).__module__.startswith("torch.")


def _set_apart(lines: Sequence[Line], path: str) -> tuple[list[Line], list[Line], list[Line]] | None:
    """The lines before the module's, its own, and those after. None if others must run in between."""
    places = [place for place, line in enumerate(lines) if _lies_in(line.owner, path)]
    if not places:
        return list(lines), [], []
    before, own, after = list(lines[: places[0]]), list[Line](), list[Line]()
    made, made_after = set[str](), set[str]()
    for line in itertools.islice(lines, places[0], places[-1] + 1):
        if _lies_in(line.owner, path):
            if not made_after.isdisjoint(line.reads):
                return None
            own.append(line)
            made.update(line.writes)
        elif line.draws:
            return None
        elif made.isdisjoint(line.reads) and made_after.isdisjoint(line.reads):
            before.append(line)
        else:
            after.append(line)
            made_after.update(line.writes)
    return before, own, [*after, *lines[places[-1] + 1 :]]
