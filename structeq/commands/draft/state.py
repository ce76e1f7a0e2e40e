"""The constructor of a drafted module, which gives it the reference's parameters and buffers under their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from structeq.commands.draft.lines import indented, with_path_replaced
from structeq.commands.draft.names import is_plain
from structeq.ir.graph import Variable


class StateLayout:
    """`lines` builds the state, and `paths` and `modules` say how the methods reach each tensor and module."""

    def __init__(self, state: Mapping[str, Variable]) -> None:
        self.lines: list[str] = []
        self.paths: dict[Variable, str] = {}
        self.modules: dict[str, str] = {}
        tree: dict[str, Any] = {}
        for name, variable in state.items():
            *owners, last = name.split(".")
            branch = tree
            for owner in owners:
                branch = branch.setdefault(owner, {})
            branch[last] = variable
        self.attributes = list(tree)
        self._add_children("self", "", tree)

    def _add_children(self, owner: str, prefix: str, children: dict[str, Any]) -> None:
        for key, child in children.items():
            is_attribute = is_plain(key) and not key.startswith("__")
            path = f"{owner}.{key}" if is_attribute else f"getattr({owner}, {key!r})"
            if isinstance(child, Variable) and child.kind == "buffer":
                self.lines.append(f"{owner}.register_buffer({key!r}, {self._tensor(child, path)})")
                continue
            value = self._tensor(child, path) if isinstance(child, Variable) else _container(child)
            self.lines.append(f"{path} = {value}" if is_attribute else f"setattr({owner}, {key!r}, {value})")
            if isinstance(child, dict):
                self.modules[prefix + key] = path
                (self._add_members if _is_a_list(child) else self._add_children)(path, f"{prefix}{key}.", child)

    def _add_members(self, owner: str, prefix: str, members: dict[str, Any]) -> None:
        """In a loop, if they are all alike."""
        start, bodies, name = len(self.lines), set(), "layer" if "[" not in owner else f"item_{owner.count('[')}"
        for index, member in members.items():
            self.modules[prefix + index], first = f"{owner}[{index}]", len(self.lines)
            self._add_children(f"{owner}[{index}]", f"{prefix}{index}.", member)
            bodies.add(tuple(with_path_replaced(line, f"{owner}[{index}]", name) for line in self.lines[first:]))
        if len(bodies) == 1 and len(members) == max(map(int, members)) + 1 > 1:
            self.lines[start:] = [f"for {name} in {owner}:", *indented(bodies.pop())]

    def _tensor(self, variable: Variable, path: str) -> str:
        if variable in self.paths:  # tied
            return self.paths[variable]
        self.paths[variable], meta = path, variable.meta
        dtype = f", dtype={meta.dtype}" if meta.dtype != torch.float32 else ""
        zeros = f"torch.zeros({', '.join(map(str, meta.shape)) or '()'}{dtype})"
        if variable.kind == "buffer":
            return zeros
        return f"nn.Parameter({zeros}{'' if variable.requires_grad else ', requires_grad=False'})"


def _is_a_list(children: dict[str, Any]) -> bool:
    positions = {str(index) for index in range(8 * len(children))}
    return all(key in positions and isinstance(child, dict) for key, child in children.items())


def _container(children: dict[str, Any]) -> str:
    if _is_a_list(children):
        return f"nn.ModuleList(nn.Module() for _ in range({max(map(int, children)) + 1}))"
    return "nn.Module()"
