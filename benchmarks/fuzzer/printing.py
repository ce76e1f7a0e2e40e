"""From a graph to PyTorch source."""

import collections
import re
import textwrap
from collections.abc import Sequence

from benchmarks.fuzzer.graphs import walk
from benchmarks.fuzzer.nodes import Constant, HandWritten, Node, Variable

_TEMPORARY = re.compile(r"\bv\d+\b")
_LONGEST_INLINED = 60

_FUNCTION = """\
(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {parameters}):
{forward}
        ctx.save_for_backward({saved})
        return result

    @staticmethod
    def backward(ctx, grad):
        [{saved}] = ctx.saved_tensors
{backward}

"""


def source_of(root: Node, inputs: Sequence[Variable]) -> str:
    """It defines `forward`, which returns a list of one tensor."""
    functions: dict[str, str] = {}
    body = textwrap.indent(_statements([root], "return [{}]", functions), " " * 4)
    classes = "".join(f"class {name}{text}" for text, name in functions.items())
    return f"{classes}def forward({', '.join(variable.name for variable in inputs)}):\n{body}\n"


def _statements(results: Sequence[Node | None], ending: str, functions: dict[str, str]) -> str:
    """Equal expressions are computed once. `functions` collects the name of each class, by its text."""
    names: dict[Node | None, str] = {None: "None"}
    temporaries: dict[str, str] = {}
    for node in (node for result in results if result for node in walk(result)):
        if node not in names:
            text = _expression(node, names, functions)
            is_atom = isinstance(node, Variable | Constant)
            names[node] = text if is_atom else temporaries.setdefault(text, f"v{len(temporaries)}")
    return _inlined(temporaries, ending.format(", ".join(names[result] for result in results)))


def _expression(node: Node, names: dict[Node | None, str], functions: dict[str, str]) -> str:
    def spelled(value: object) -> object:
        if isinstance(value, tuple) and isinstance(value[0], Node):
            return ", ".join(names[item] for item in value)
        return names[value] if isinstance(value, Node) else value

    if isinstance(node, HandWritten):
        name = functions.setdefault(_function(node, functions), f"Op{len(functions)}")
        return f"{name}.apply({spelled(node.arguments)})"
    return node.template.format(**{field: spelled(value) for field, value in node.fields.items()})


def _function(node: HandWritten, functions: dict[str, str]) -> str:
    forward = textwrap.indent(_statements([node.forward], "result = {}", functions), " " * 8)
    backward = textwrap.indent(_statements(node.backward, "return {}", functions), " " * 8)
    parameters = ", ".join(parameter.name for parameter in node.parameters)
    saved = f"{parameters}, result" if "result" in backward else parameters
    return _FUNCTION.format(parameters=parameters, saved=saved, forward=forward, backward=backward)


def _inlined(temporaries: dict[str, str], ending: str) -> str:
    """A short expression with one use goes where it is used."""
    uses = collections.Counter(_TEMPORARY.findall(" ".join([*temporaries, ending])))
    short: dict[str, str] = {}
    lines = []

    def filled(text: str) -> str:
        return _TEMPORARY.sub(lambda match: short.get(match[0], match[0]), text)

    for text, name in temporaries.items():
        if uses[name] == 1 and len(filled(text)) <= _LONGEST_INLINED:
            short[name] = filled(text)
        else:
            lines.append(f"{name} = {filled(text)}")
    return "\n".join([*lines, filled(ending)])
