"""The text of a draft."""

from __future__ import annotations

import ast
import collections
import copy
import dataclasses
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from structeq.commands.draft.functions import Outline
from structeq.commands.draft.lines import WIDTH, Line, indented, laid_out, local_names, reads_of, wrapped, writes_of
from structeq.commands.draft.names import RESERVED, Identifiers, Labels, is_plain
from structeq.commands.draft.schedule import Assignment, Part, Schedule
from structeq.commands.draft.sizes import Size, with_sizes
from structeq.commands.draft.spelling import literal, tuple_of
from structeq.commands.draft.state import StateLayout
from structeq.commands.draft.tidying import tidied
from structeq.ir.graph import GENERATOR, Draw, Meta, Node, Variable, ancestors
from structeq.programs.signature import Signature, final_name
from structeq.report.page import printable
from structeq.runtime.statements import statement_at
from structeq.tracing import Trace

_IMPORTS = {"torch": "import torch", "F": "import torch.nn.functional as F", "nn": "from torch import nn"}
_OF_PARAMETERS = "**{name: grads[tensor] for name, tensor in self.named_parameters() if tensor in grads}"


class Writer:
    def __init__(
        self, trace: Trace, signature: Signature, labels: Labels, module: nn.Module | None, is_literal: bool
    ) -> None:
        self._outcome, self._signature, self._is_module = trace.outcome, signature, module is not None
        self._modules = {} if module is None else dict(module.named_modules())
        self._state = StateLayout(signature.state)
        self._namespace = Identifiers([*(RESERVED - {*signature.arguments}), "torch", "self", "module", "grads"])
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
        copies = self._name_the_values()
        self.setup = self._setup()
        self._forward = [*self._checks(), *map(Line, copies), *self._body("forward"), *self._writes("forward")]
        self._backward = [*self._with_gradients_stored(self._body("backward")), *self._writes("backward")]

    @property
    def lines(self) -> list[Line]:
        """Of both passes."""
        return [*self._forward, *self._backward]

    @property
    def inputs(self) -> dict[str, Variable]:
        """The tensors among the arguments, by the code that reaches them."""
        return {code: leaf for code, leaf in self._places.items() if isinstance(leaf, Variable)}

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

    def text(self, source: str, sizes: Sequence[Size]) -> str:
        namespace = copy.deepcopy(self._namespace)
        named = {namespace.fresh(size.constant.lower()): size for size in sizes}
        lines, count = with_sizes(self.lines, named), len(self._forward)
        anchor = next(iter([*self.inputs, *self._state.paths.values()]), None)
        opening = [Line(f"{name} = {size.source}") for name, size in named.items()]
        opening += [Line(f"device = {anchor}.device" if anchor else "device = None")] * ("device" in reads_of(lines))
        parameters = [*self._arguments.values()], [*self._cotangents.values()]
        outline = Outline(
            [*opening, *lines[:count], Line(f"return {self._returned()}, saved")],
            [*[Line("grads = {}")] * ("grads" in reads_of(lines)), *lines[count:], self._returned_gradients()],
            ["self", *parameters[0], *parameters[1]],
            [*named, "self", "device", "grads"],
            namespace,
        )
        outline.gather(self._modules, self._state.modules)
        forward, backward = self._passes(outline, *parameters)
        if self._is_module:
            constructor = ["def __init__(self, *args, **kwargs):", *indented(["super().__init__()", *self.setup])]
            parts = [
                *outline.definitions,
                ["class ModelNew(nn.Module):", *indented([*constructor, "", *forward, "", *backward])],
            ]
        else:
            parts = [self.setup, forward, backward]
        body = "\n\n\n".join("\n".join(rows) for rows in parts if rows)
        used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        imports = "".join(f"{line}\n" for name, line in _IMPORTS.items() if name in used)
        header = self._header(source, list(named))
        return f"{header}\n\n{imports}\n\n{body}\n" if imports else f"{header}\n\n\n{body}\n"

    def _setup(self) -> list[str]:
        schedule, rows = self._schedule, [*self._state.lines, *laid_out(self._body("setup"))]
        kept = (schedule.names[node] for node in schedule.nodes if self._is_module and self._is_a_constant(node))
        return [*rows, *(f"self.register_buffer({name!r}, {name}, persistent=False)" for name in kept)]

    def _is_a_constant(self, node: Node) -> bool:
        schedule = self._schedule
        return schedule.parts[node] == "setup" and node in schedule.names and schedule.is_read_by_a_pass(node)

    def _header(self, source: str, sizes: list[str]) -> str:
        examples = [
            f"{code} is {leaf.meta if isinstance(leaf, Variable) else _shown(leaf)}"
            for code, leaf in self._places.items()
        ]
        free = f"It reads {' and '.join(sizes)} from its inputs: prove it for a range of sizes with --vary. Other sizes"
        paragraphs = [
            f"An explicit forward and backward, drafted by structeq from {source}.",
            f"{free if sizes else 'Sizes'}, dtypes and Python values are fixed in this code."
            + (f" It was proved where {'; '.join(examples)}." if examples else ""),
        ]
        if self._state.lines:
            paragraphs.append("The parameters start as zeros: load the reference's state_dict.")
        text = "\n\n".join(textwrap.fill(printable(paragraph), WIDTH - 3) for paragraph in paragraphs)
        return '"""' + text.replace("\\", "\\\\").replace('"', "'") + '\n"""'

    def _checks(self) -> list[Line]:
        return [Line(f"assert {code}.shape == {variable.meta.shape}") for code, variable in self.inputs.items()]

    def _returned(self) -> str:
        codes = self._schedule.codes
        outputs = {
            name: codes[self._outputs[name]].text if name in self._outputs else ast.unparse(ast.parse(literal(value)))
            for name, value in self._outcome.outputs.items()
        }
        return _nested(outputs, "output")

    def _is_a_parameter(self, name: str) -> bool:
        return self._is_module and self._signature.named_variables[name].kind == "parameter"

    def _returned_gradients(self) -> Line:
        entries = [
            (f'"{name}": ' if re.fullmatch(r"[\w.]+", name) else f"{name!r}: ") + self._schedule.codes[node].text
            for name, node in self._gradients.items()
            if not self._is_a_parameter(name)
        ]
        if len(entries) == len(self._gradients):
            return Line(wrapped("return ", entries, "", "{}"), comment="")
        text = wrapped("return ", [*entries, _OF_PARAMETERS], "", "{}") if entries else f"return {_OF_PARAMETERS[2:]}"
        return Line(text, comment="")

    def _with_gradients_stored(self, lines: list[Line]) -> list[Line]:
        """A parameter's goes into `grads`, in the module that computes it if that holds the parameter."""
        stores = collections.defaultdict(list)
        for name in filter(self._is_a_parameter, self._gradients):
            stores[self._schedule.codes[self._gradients[name]].text].append(name)
        read = {*reads_of(lines), *self._returned_gradients().reads, *reads_of(self._writes("backward"))}

        def stored(name: str, code: str, like: Line) -> Line:
            owner = like.owner
            while owner and not name.startswith(f"{owner}."):
                owner = owner.rpartition(".")[0]
            target = f"grads[{self._paths[self._signature.named_variables[name]]}]"
            return dataclasses.replace(like, text=f"{target} = {code}", owner=owner)

        written = []
        for line in lines:
            names = [(name, code) for code in line.writes for name in stores.pop(code, ())]
            target, _, code = line.text.partition(" = ")
            if len(names) == 1 and target == names[0][1] and target not in read:
                written.append(stored(names[0][0], code, line))
            else:
                written += [line, *(stored(name, code, line) for name, code in names)]
        return [*written, *(stored(name, code, Line("")) for code, names in stores.items() for name in names)]

    def _passes(self, outline: Outline, arguments: list[str], cotangents: list[str]) -> tuple[list[str], list[str]]:
        at_hand = {*arguments, *writes_of(outline.forward)} - {"index"}
        own = (name for name in writes_of([*outline.forward, *outline.backward]) if name not in RESERVED)
        taken = {*RESERVED, *arguments, *cotangents, *self._schedule.names_in("setup")}
        names = local_names(own, Identifiers(taken))
        saved = [names.get(name, name) for name in reads_of(outline.backward) if name in at_hand]
        (*forward, ending), backward = (
            [line.renamed(names) for line in lines] for lines in (outline.forward, outline.backward)
        )
        forward += [Line(wrapped("saved = ", saved) if saved else "saved = None", comment=""), ending]
        backward[:0] = [Line(wrapped("", saved, " = saved"))] * bool(saved)
        return self._function("forward", arguments, forward), self._function(
            "backward", ["saved", *cotangents], backward
        )

    def _function(self, name: str, parameters: list[str], body: list[Line]) -> list[str]:
        header = f"def {name}({', '.join(['self', *parameters] if self._is_module else parameters)}):"
        return ["@torch.no_grad()", header, *indented(laid_out(body))]

    def _writes(self, part: Part) -> list[Line]:
        schedule = self._schedule
        finals = (
            item for item in self._finals.items() if (schedule.parts[item[1]] == "backward") == (part == "backward")
        )
        return [Line(f"{self._paths[v]}.copy_({schedule.codes[node].text})", comment="") for v, node in finals]

    def _body(self, part: Part) -> list[Line]:
        lines = []
        for line in self._schedule.lines[part]:
            is_unpacked = len(line.targets) == 1 and line.node.meta is not None and not isinstance(line.node.meta, Meta)
            text = f"{', '.join(line.targets)}{',' * is_unpacked} = {line.code.text}"
            lines.append(Line(text, line.node.site.module, _comment(line, part), isinstance(line.node.op, Draw)))
        return lines


def _needs_a_gradient(root: Node) -> bool:
    return any(isinstance(node.op, Variable) and node.op.kind == "cotangent" for node in ancestors([root]))


def _shown(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, int | float | str) else f"that {type(value).__name__}"


def _comment(line: Assignment, part: Part) -> Any:
    statement = statement_at(next(iter(line.node.site.stack), None))
    if statement is None:
        return None
    if line.node.is_view and len(line.code.reads) == 1 and line.code.text.count("(") <= 1:
        return ""  # it speaks for itself
    role = "backward of " if part == "backward" and line.node.site.derived else ""
    text = f"{role}{os.path.basename(statement.frame.file)}:{statement.frame.line}: {statement.text}"
    return "# " + textwrap.shorten(printable(text), WIDTH - 10, placeholder=" ...")


def _nested(leaves: Mapping[str, str], name: str) -> str:
    """The tuples and dicts whose leaves have these dotted names."""
    if name in leaves:
        return leaves[name]
    keys = list(dict.fromkeys(path[len(name) + 1 :].split(".")[0] for path in leaves if path.startswith(f"{name}.")))
    items = [_nested(leaves, f"{name}.{key}") for key in keys]
    if keys == list(map(str, range(len(keys)))):
        return tuple_of(items)
    return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(keys, items)) + "}"
