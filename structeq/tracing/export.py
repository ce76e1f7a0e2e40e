"""A raw graph as a `torch.fx.GraphModule`."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structeq.ir.evaluate import START
from structeq.ir.graph import (
    GENERATOR,
    Draw,
    Graph,
    Node,
    Opaque,
    Position,
    Table,
    Variable,
    completes,
    map_nodes,
    presumed,
)


def to_graph_module(graph: Graph, variables: Sequence[Variable]) -> torch.fx.GraphModule:
    """The module takes the variables in order, and returns a dict of the results."""
    fx, root = torch.fx.Graph(), torch.nn.Module()
    placeholders: dict[Variable, torch.fx.Node] = {}
    for variable in variables:
        name = _identifier(variable.name, taken={node.target for node in placeholders.values()})
        placeholders[variable] = fx.placeholder(name)
        placeholders[variable].meta.update(name=variable.name, kind=variable.kind, **_tensor_meta(variable.meta))
    made: dict[Node, torch.fx.Node] = {}
    drawn: dict[str, torch.fx.Node] = {}
    generator = _Generator(fx, root, [node.op for node in graph.nodes if isinstance(node.op, Draw)])
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Variable):
            made[node] = placeholders[op]
        elif isinstance(op, Draw) and op.after in drawn:  # recomputed from a restored generator
            made[node] = drawn[op.after]
        elif not isinstance(op, Position) and op not in (completes, presumed):
            if isinstance(op, Table):
                root.register_buffer(f"table_{len(made)}", op.value, persistent=False)
                made[node] = fx.get_attr(f"table_{len(made)}")
            else:
                args, kwargs = map_nodes((node.args, node.kwargs), made.__getitem__)
                if isinstance(op, Draw):
                    generator.move_to(op)
                made[node] = fx.call_function(_target(op), args, kwargs)
            made[node].meta.update(_provenance(node), **_tensor_meta(node.meta))
            if isinstance(op, Draw):
                drawn[op.after] = made[node]
    fx.output({name: made[node] for name, node in graph.results.items() if name != GENERATOR})
    return torch.fx.GraphModule(root, fx, "JointGraph")


class _Generator:
    """Where a program seeds or restores the generator between its draws, so does the graph."""

    def __init__(self, fx: torch.fx.Graph, root: torch.nn.Module, draws: list[Draw]) -> None:
        self._fx, self._root, self._position = fx, root, START
        self._needed = {draw.before for draw in draws}
        self._saved: dict[str, torch.fx.Node] = {}

    def move_to(self, draw: Draw) -> None:
        self._needed.discard(draw.before)
        if draw.before != self._position:
            if self._position in self._needed:
                self._saved[self._position] = self._fx.call_function(torch.get_rng_state)
            if draw.state is not None:
                name = f"generator_state_{len(self._saved)}"
                self._root.register_buffer(name, draw.state, persistent=False)
                self._saved[draw.before] = self._fx.get_attr(name)
            if draw.before in self._saved:
                self._fx.call_function(torch.set_rng_state, (self._saved[draw.before],))
        self._position = draw.after


def _target(op: Any) -> Callable[..., Any]:
    if isinstance(op, Draw) or (isinstance(op, Opaque) and not op.written):
        return op.op
    if not isinstance(op, Opaque):
        return op  # type: ignore[no-any-return]

    def functional(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    functional.__name__ = functional.__qualname__ = f"{op.op.overloadpacket.__name__}_functional"
    return functional


def _identifier(name: str, taken: set[Any]) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    while keyword.iskeyword(name) or name in taken or name in ("self", "torch"):
        name += "_"
    return name


def _tensor_meta(meta: Any) -> dict[str, Any]:
    return {"shape": torch.Size(meta.shape), "dtype": meta.dtype} if hasattr(meta, "shape") else {}


def _provenance(node: Node) -> dict[str, Any]:
    site, frame = node.site, node.site.frame
    trace = "".join(
        f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.text.strip()}\n' for f in site.stack[::-1]
    )
    return {
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "stack_trace": trace,
        "module": site.module,
        "phase": site.phase,
    }
