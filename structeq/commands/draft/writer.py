"""The text of a draft."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from structeq.commands.draft.names import Identifiers, Labels, is_plain
from structeq.commands.draft.schedule import Assignment, Part, Schedule
from structeq.commands.draft.spelling import literal, tuple_of
from structeq.commands.draft.state import StateLayout
from structeq.commands.draft.tidying import tidied
from structeq.ir.graph import GENERATOR, Node, Variable, ancestors
from structeq.programs.signature import Signature, final_name
from structeq.report.page import printable
from structeq.runtime.statements import statement_at
from structeq.tracing import Trace

_WIDTH = 120
_RESERVED = ("torch", "nn", "F", "self", "saved", "device", "forward", "backward", "training", "_", *dir(builtins))
_IMPORTS = {"torch": "import torch", "F": "import torch.nn.functional as F", "nn": "from torch import nn"}


class Writer:
    def __init__(self, trace: Trace, signature: Signature, labels: Labels, is_module: bool, is_literal: bool) -> None:
        self._outcome, self._signature, self._is_module = trace.outcome, signature, is_module
        self._state = StateLayout(signature.state)
        self._namespace = Identifiers(
            [*(name for name in _RESERVED if name not in signature.arguments), "torch", "self"]
        )
        self._arguments = {name: self._namespace.fresh(name) for name in signature.arguments}
        self._cotangents = {v: self._namespace.fresh(f"d_{name}") for name, v in signature.cotangents.items()}
        self._places = dict(self._argument_places())
        self._paths = {leaf: code for code, leaf in self._places.items() if isinstance(leaf, Variable)}
        self._paths |= self._state.paths | self._cotangents

        results = {name: node for name, node in trace.graph.results.items() if name != GENERATOR}
        draws = trace.graph.results[GENERATOR].inputs  # each moves the generator, whether or not it is used
        roots, labels = tidied([*results.values(), *draws], labels, is_literal)
        self._results, draws = dict(zip(results, roots)), tuple(roots[len(results) :])
        variables = signature.named_variables
        self._outputs = {name: self._results[name] for name in self._outcome.outputs if name in results}
        self._finals = {
            v: self._results[final_name(name)] for name, v in variables.items() if final_name(name) in results
        }
        self._gradients = {
            name: self._results[f"{name}.grad"]
            for name, gradient in self._outcome.gradients.items()
            if gradient is not None and variables[name].name == name
        }
        early = [node for node in (*self._finals.values(), *draws) if not _needs_a_gradient(node)]
        self._schedule = Schedule(
            [*self._outputs.values(), *early],
            [*self._gradients.values(), *self._finals.values(), *draws],
            labels,
            is_literal,
        )
        self._copies = self._name_the_values()

    def _argument_places(self) -> Iterator[tuple[str, Any]]:
        pending = [(self._arguments[name], tree) for name, tree in self._signature.arguments.items()]
        for code, tree in pending:
            if isinstance(tree, Mapping | list | tuple):
                items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
                pending += [(f"{code}[{key!r}]", child) for key, child in items]
            elif dataclasses.is_dataclass(tree) and not isinstance(tree, type | Variable):
                pending += [(f"{code}.{field.name}", getattr(tree, field.name)) for field in dataclasses.fields(tree)]
            else:
                yield code, tree

    def _name_the_values(self) -> list[str]:
        """Returns the forward's first lines, which give a name to each variable that needs one."""
        schedule, given, lines = self._schedule, {}, []
        for node in schedule.nodes:
            if isinstance(variable := node.op, Variable):
                given[node] = path = self._paths[variable]
                if variable in self._finals and schedule.is_needed_later(node):
                    given[node] = self._namespace.fresh(f"old_{variable.name}")
                    lines.append(f"{given[node]} = {path}.clone()")
                elif variable.kind == "input" and not is_plain(path):
                    given[node] = self._namespace.fresh(variable.name)
                    lines.append(f"{given[node]} = {path}")
        wishes = {node: f"new_{variable.name}" for variable, node in self._finals.items()}
        wishes |= {node: f"d_{name}" for name, node in self._gradients.items()}
        wishes |= {node: name for name, node in self._outputs.items() if not schedule.has_a_name(node)}
        self._namespace.reserve(self._state.attributes)
        schedule.write(given, wishes, self._namespace, "self.{}" if self._is_module else "{}")
        return lines

    def text(self, source: str) -> str:
        setup = self._body("setup")
        functions = [self._forward(), self._backward()]
        if self._is_module:
            kept = (node for node in self._schedule.nodes if self._is_a_constant(node))
            setup += [
                f"self.register_buffer({self._schedule.names[node]!r}, {self._schedule.names[node]}, persistent=False)"
                for node in kept
            ]
            constructor = [
                "def __init__(self, *args, **kwargs):",
                *_indented(["super().__init__()", *self._state.lines, *setup]),
            ]
            body = "\n".join(
                ["class ModelNew(nn.Module):", *_indented([*constructor, "", *functions[0], "", *functions[1]])]
            )
        else:
            body = "\n\n\n".join("\n".join(lines) for lines in (setup, *functions) if lines)
        used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        imports = "\n".join(line for name, line in _IMPORTS.items() if name in used)
        return (
            f"{self._header(source)}\n\n{imports}\n\n\n{body}\n" if imports else f"{self._header(source)}\n\n\n{body}\n"
        )

    def _is_a_constant(self, node: Node) -> bool:
        schedule = self._schedule
        return schedule.parts[node] == "setup" and node in schedule.names and schedule.is_read_by_a_pass(node)

    def _header(self, source: str) -> str:
        fixed = [
            f"{code} is {leaf.meta if isinstance(leaf, Variable) else _shown(leaf)}"
            for code, leaf in self._places.items()
        ]
        paragraphs = [
            f"An explicit forward and backward, drafted by structeq from {source}.",
            "Sizes, dtypes and Python values are fixed in this code, and loops are unrolled"
            + (f": {'; '.join(fixed)}." if fixed else "."),
        ]
        if self._state.lines:
            paragraphs.append("The parameters start as zeros: load the reference's state_dict.")
        text = "\n\n".join(textwrap.fill(printable(paragraph), _WIDTH - 3) for paragraph in paragraphs)
        return '"""' + text.replace("\\", "\\\\").replace('"', "'") + '\n"""'

    def _forward(self) -> list[str]:
        codes, saved = self._schedule.codes, self._saved()
        tensors = {code: leaf for code, leaf in self._places.items() if isinstance(leaf, Variable)}
        checks = [f"assert {code}.shape == {variable.meta.shape}" for code, variable in tensors.items()]
        body = [*self._copies, *self._body("forward"), *self._writes("forward")]
        outputs = {
            name: codes[self._outputs[name]].text if name in self._outputs else ast.unparse(ast.parse(literal(value)))
            for name, value in self._outcome.outputs.items()
        }
        returned = _nested(outputs, "output")
        ending = [*_wrapped("saved = ", saved), f"return {returned}, saved"] if saved else [f"return {returned}, None"]
        anchor = next(iter([*tensors, *self._state.paths.values()]), None)
        return self._function(
            "forward", [*self._arguments.values()], [*checks, *_device(body, anchor), *body, "", *ending]
        )

    def _backward(self) -> list[str]:
        codes, saved, cotangents = self._schedule.codes, self._saved(), [*self._cotangents.values()]
        body = [*self._body("backward"), *self._writes("backward")]
        entries = [f'"{name}": ' if re.fullmatch(r"[\w.]+", name) else f"{name!r}: " for name in self._gradients]
        entries = [key + codes[node].text for key, node in zip(entries, self._gradients.values())]
        opening = [*(_wrapped("", saved, " = saved") if saved else ()), *_device(body, next(iter(cotangents), None))]
        return self._function(
            "backward", ["saved", *cotangents], [*opening, *body, "", *_wrapped("return ", entries, "", "{}")]
        )

    def _function(self, name: str, parameters: list[str], body: list[str]) -> list[str]:
        if self._is_module:
            parameters = ["self", *parameters]
        header = f"def {name}({', '.join(parameters)}):"
        return ["@torch.no_grad()", header, *_indented("\n".join(body).strip("\n").split("\n"))]

    def _saved(self) -> list[str]:
        schedule = self._schedule
        late = [node for node in self._finals.values() if schedule.parts[node] == "backward"]
        codes = [
            *(line.code for line in schedule.lines["backward"]),
            *(schedule.codes[node] for node in (*self._gradients.values(), *late)),
        ]
        read = sorted(
            {node for code in codes for node in code.reads if schedule.parts[node] == "forward"},
            key=lambda node: node.serial,
        )
        return [name for node in read if is_plain(name := schedule.codes[node].text)]

    def _writes(self, part: Part) -> list[str]:
        schedule = self._schedule
        finals = (
            item for item in self._finals.items() if (schedule.parts[item[1]] == "backward") == (part == "backward")
        )
        lines = [f"{self._paths[variable]}.copy_({schedule.codes[node].text})" for variable, node in finals]
        return ["", *lines] if lines else []

    def _body(self, part: Part) -> list[str]:
        lines, previous = [], None
        for line in self._schedule.lines[part]:
            if (comment := _comment(line, part)) not in (None, previous):
                lines += ["", comment]
                previous = comment
            is_unpacked = line.node.meta is not None and len(line.targets) == 1 and not hasattr(line.node.meta, "dtype")
            targets = f"{line.targets[0]}," if is_unpacked else ", ".join(line.targets)
            lines.append(f"{targets} = {line.code.text}")
        return lines[1:] if part == "setup" and lines[:1] == [""] else lines


def _needs_a_gradient(root: Node) -> bool:
    return any(isinstance(node.op, Variable) and node.op.kind == "cotangent" for node in ancestors([root]))


def _shown(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, int | float | str) else f"that {type(value).__name__}"


def _comment(line: Assignment, part: Part) -> Any:
    statement = statement_at(line.node.site.frame)
    if statement is None:
        return None
    role = "backward of " if part == "backward" and line.node.site.derived else ""
    text = f"{role}{os.path.basename(statement.frame.file)}:{statement.frame.line}: {statement.text}"
    return "# " + textwrap.shorten(printable(text), _WIDTH - 10, placeholder=" ...")


def _device(body: Sequence[str], anchor: str | None) -> list[str]:
    is_needed = any("device=device" in line for line in body)
    return [f"device = {anchor}.device" if anchor else "device = None"] if is_needed else []


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _wrapped(before: str, items: Sequence[str], after: str = "", brackets: str = "()") -> list[str]:
    enclosed = tuple_of(list(items)) if brackets == "()" else f"{brackets[0]}{', '.join(items)}{brackets[1]}"
    line = f"{before}{enclosed}{after}"
    if len(line) <= _WIDTH - 8:
        return [line]
    rows = textwrap.wrap(", ".join(items) + ",", _WIDTH - 12) if brackets == "()" else [f"{item}," for item in items]
    return [before + brackets[0], *_indented(rows), brackets[1] + after]


def _nested(leaves: Mapping[str, str], name: str) -> str:
    """The tuples and dicts whose leaves have these dotted names."""
    if name in leaves:
        return leaves[name]
    keys = list(dict.fromkeys(path[len(name) + 1 :].split(".")[0] for path in leaves if path.startswith(f"{name}.")))
    items = [_nested(leaves, f"{name}.{key}") for key in keys]
    if keys == list(map(str, range(len(keys)))):
        return tuple_of(items)
    return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(keys, items)) + "}"
