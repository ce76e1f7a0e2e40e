"""The body of a repro script. It is copied into the script as text, so it imports nothing of structeq's."""

import ast
import contextlib
import inspect
import os
import random
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

Tensors = dict[str, torch.Tensor]
Paired = Callable[[Tensors], Tensors]  # from the reference's state to production's


class Float64(TorchDispatchMode):
    """Widens every float, so that rounding explains no difference, and fills uninitialised memory with NaN."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            narrow = (torch.float16, torch.bfloat16, torch.float32)
            if isinstance(value, torch.Tensor):
                return value.double() if value.dtype in narrow and not (op.is_view or op._schema.is_mutable) else value
            return torch.float64 if isinstance(value, torch.dtype) and value in narrow else value

        result = op(*tree_map(widen, args), **tree_map(widen, kwargs or {}))
        return result.fill_(torch.nan) if "empty" in op.name() and result.is_floating_point() else result


def execute(module: types.ModuleType, overrides: dict[str, Any]) -> None:
    """`overrides` has names such as `N`, and `Config.hidden` for a default in the body of a class."""
    path = str(module.__file__)
    for statement in ast.parse(Path(path).read_bytes(), path).body:
        if isinstance(statement, ast.ClassDef):
            for line in [line for line in statement.body if isinstance(line, ast.Assign | ast.AnnAssign)]:
                target = line.target if isinstance(line, ast.AnnAssign) else line.targets[0]
                if (name := f"{statement.name}.{ast.unparse(target)}") in overrides:
                    line.value = ast.parse(repr(overrides[name]), mode="eval").body
        exec(compile(ast.Module([statement], []), path, "exec", dont_inherit=True), vars(module))
        vars(module).update({name: value for name, value in overrides.items() if name in vars(module)})


def override_siblings(overrides: dict[Path, dict[str, Any]]) -> None:
    plain = SourceFileLoader.exec_module

    def run(loader: SourceFileLoader, module: types.ModuleType) -> None:
        own = overrides.get(Path(loader.path).resolve())
        return execute(module, own) if own else plain(loader, module)

    SourceFileLoader.exec_module = run  # type: ignore[method-assign,assignment]


def constructed(cls: Any, given: Any) -> Any:
    if isinstance(cls, torch.nn.Module):
        return cls
    if isinstance(given, Mapping):
        return cls(**given)
    if len(given) == 2 and isinstance(given[0], list | tuple) and isinstance(given[1], Mapping):
        with contextlib.suppress(TypeError):
            return cls(*given[0], **given[1])
    return cls(*given)


def load(path: Path, overrides: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    for name, module in list(sys.modules.items()):  # each file may have a sibling of the same name
        sibling = path.with_name(f"{name}.py")
        if sibling.exists() and Path(getattr(module, "__file__", None) or sibling) != sibling:
            del sys.modules[name]
    sys.path.insert(0, str(path.parent))
    module = sys.modules[f"repro_{path.stem}"] = types.ModuleType(f"repro_{path.stem}")
    module.__file__ = str(path)
    execute(module, overrides.get(path, {}))
    return vars(module)


def mapped(tree: Any, name: str, function: Callable[[str, torch.Tensor], Any]) -> Any:
    if isinstance(tree, torch.Tensor):
        return function(name, tree)
    if isinstance(tree, Mapping):
        return {key: mapped(item, f"{name}.{key}", function) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(item, f"{name}.{index}", function) for index, item in enumerate(tree)]
    return tree


def named(tree: Any, name: str) -> Tensors:
    found: Tensors = {}
    mapped(tree, name, lambda path, tensor: found.setdefault(path.lstrip("."), tensor))
    return found


def outputs_of(returned: Any) -> Tensors:
    return named(returned[0] if isinstance(returned, list | tuple) and len(returned) == 1 else returned, "output")


def positional_names(function: Any, count: int) -> list[str]:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return [*(p.name for p in parameters if p.kind < p.VAR_POSITIONAL), *map(str, range(count))][:count]


def by_name(function: Any, values: list[Any], keywords: Sequence[str]) -> dict[str, Any]:
    """The last values are keywords, unless the function has other names for them."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = keywords if takes_any or parameters.keys() >= set(keywords) else []
    given = dict(zip([*positional_names(function, len(values) - len(keywords)), *keywords], values))
    return {name: given[name] for name in parameters if name in given} | given


def call(function: Any, arguments: dict[str, Any]) -> Any:
    names = positional_names(function, len(arguments))
    count = next((place for place, name in enumerate(arguments) if name != names[place]), len(arguments))
    return function(*list(arguments.values())[:count], **dict(list(arguments.items())[count:]))


def placed(value: torch.Tensor, strides: Sequence[int], offset: int, size: int) -> torch.Tensor:
    """The value in a storage of that size, whose other elements are NaN. A stride of 0 repeats the first element."""
    tensor = value.new_full([size], torch.nan if value.is_floating_point() else 0).as_strided(
        value.shape, strides, offset
    )
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[distinct].copy_(value[distinct])
    return tensor.detach()


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return placed(tensor.detach(), tensor.stride(), int(tensor.storage_offset()), size).requires_grad_(
        tensor.requires_grad
    )


def seed(number: int) -> None:
    torch.manual_seed(number)
    random.seed(number)


class Side:
    def __init__(
        self,
        case: dict[str, Any],
        file: dict[str, Any],
        reference: dict[str, Any],
        paired: Paired | None = None,
        job: Any = None,
    ) -> None:
        """`job` makes one program of all the ranks of a mesh."""
        self.case, self.file, self.hooks = case, file, {} if file is reference else file
        self.paired, self.role = paired, "production" if self.hooks else "reference"
        seed(0)
        cls = self.hooks.get("ModelNew") or file.get("Model")
        is_imported = cls is not None and cls.__module__ != file["__name__"] and "ModelNew" not in self.hooks
        if cls is None or (is_imported and file.keys() & {"forward", "forward_backward"}):
            self.program = types.SimpleNamespace(**file)
        else:
            self.program = constructed(cls, reference.get("get_init_inputs", list)()).train(not case["eval"])
        self.program = job(self.program, case) if job else self.program
        seed(1)
        examples = reference["get_inputs"]()
        if case["keywords"] is not None:
            args, kwargs = ([], examples) if isinstance(examples, Mapping) else examples
            examples = [*args, *(kwargs[name] for name in case["keywords"])]
        self.examples = dict(zip(case["arguments"], examples))
        self.state: Tensors = self.program.state_dict(keep_vars=True) if hasattr(self.program, "state_dict") else {}

    def convert(self, values: Tensors) -> tuple[dict[str, Any], Tensors]:
        arguments = [mapped(tree, name, lambda path, _: values[path]) for name, tree in self.examples.items()]
        state = {name: values[variable] for name, variable in self.case["state"].items()}
        keywords = self.case["keywords"] or ()
        if "convert_inputs" in self.hooks:
            converted = call(self.hooks["convert_inputs"], by_name(self.hooks["convert_inputs"], arguments, keywords))
            keywords = list(converted) if keywords and isinstance(converted, Mapping) else ()
            converted = list(converted.values()) if keywords else converted
            arguments = list(converted) if isinstance(converted, list | tuple) else [converted]
        if "convert_state_dict" in self.hooks:
            state = self.hooks["convert_state_dict"](state)
        elif self.paired is not None:
            state = self.paired(state)
        function = getattr(self.program, "forward_backward", None) or self.program.forward
        return by_name(function, arguments, keywords), state

    def step(self, values: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs and gradients, and then the final values of the inputs and the state."""
        examples, sources = named(self.examples, "") | self.state, {}
        for name, (dtype, requires_grad, place) in self.case["variables"].items():
            dtype = torch.float64 if self.case["float64"] and dtype.is_floating_point and dtype.itemsize > 1 else dtype
            device = next(iter(examples.values())).device
            sources[name] = placed(values[name].to(device, dtype), *place).requires_grad_(requires_grad)
        arguments, state = self.convert(sources)
        converted = named(arguments, "") | state
        arguments = mapped(arguments, "", lambda _, t: own_copy(t))
        for name, value in state.items():
            self.state[name].data, self.state[name].grad = value.detach().clone(), None
            if self.case["sets requires_grad"]:
                self.state[name].requires_grad_(value.requires_grad)
        own = named(arguments, "") | {name: self.state[name] for name in state}

        seed(self.case["seed"])
        with torch.set_grad_enabled(self.case["has gradients"]):
            outputs, gradients = self.forward_and_backward(arguments, own, values)
        distinct = {id(own[name]): name for name, g in gradients.items() if converted[name].requires_grad}.values()
        torch.autograd.backward([converted[name] for name in distinct], [gradients[name] for name in distinct])
        results = outputs | {"the generator's position": torch.get_rng_state()}
        for name, source in sources.items():
            results[f"{name}.grad"] = torch.zeros_like(source) if source.grad is None else source.grad
        return results, own | {name: self.program.state_dict()[name] for name in state}

    def forward_and_backward(self, arguments: dict[str, Any], own: Tensors, values: Tensors) -> tuple[Tensors, Tensors]:
        program, publish = self.program, self.hooks.get("convert_outputs", lambda outputs: outputs)
        is_explicit = self.role in self.case["explicit"]
        if hasattr(program, "forward_backward"):
            with torch.no_grad():
                returned, gradients = call(program.forward_backward, arguments)
            outputs = outputs_of(publish(returned))
        elif is_explicit:
            with torch.no_grad():
                returned, saved = call(program.forward, arguments)
            returned = mapped(returned, "", lambda _, t: t.detach().clone().requires_grad_(t.is_floating_point()))
            outputs = outputs_of(publish(returned))
            if not self.send_back(outputs, values):
                return outputs, {}
            with torch.no_grad():
                arriving = [tensor.grad for tensor in outputs_of(returned).values() if tensor.grad is not None]
                gradients = program.backward(saved, *arriving)
        else:
            outputs = outputs_of(publish(call(program if callable(program) else program.forward, arguments)))
            before_backward = {name: output.detach().clone() for name, output in outputs.items()}
            self.send_back(outputs, values)
            return before_backward, {name: t.grad for name, t in own.items() if t.is_leaf and t.grad is not None}
        if not isinstance(gradients, Mapping):
            gradients = dict(zip(arguments, gradients if isinstance(gradients, list | tuple) else [gradients]))
        return outputs, named(gradients, "")

    def send_back(self, outputs: Tensors, values: Tensors) -> bool:
        chosen = {name: t for name, t in outputs.items() if name in self.case["arriving"] and t.requires_grad}
        arriving = [placed(values[f"{name}.grad"].to(t), *self.case["arriving"][name]) for name, t in chosen.items()]
        torch.autograd.backward(list(chosen.values()), arriving)
        return bool(chosen)


def main(case: dict[str, Any], calls: list[Tensors], folder: Path, paired: Paired, job: Any = None) -> int:
    """A path on the command line receives production's results."""
    registry = types.SimpleNamespace(reference_for=lambda target: lambda reference: reference, HeldByStage=object)
    sys.modules["structeq"] = registry  # type: ignore[assignment]
    torch.set_default_dtype(torch.float64 if case["float64"] else torch.float32)
    precision = Float64() if case["float64"] else contextlib.nullcontext()  # type: ignore[no-untyped-call]
    overrides = {(folder / file).resolve(): values for file, values in case["overrides"].items()}
    override_siblings(overrides)
    sys.path.append(str(folder / case["working folder"]))
    with precision, torch.compiler.set_stance("default" if case["compiles"] else "force_eager"):
        with torch.compiler.set_stance("force_eager"):
            file = load((folder / case["reference"]).resolve(), overrides)
            reference = Side(case, file, file)
            expected, expected_finals = [reference.step(values) for values in calls][-1]
        production = Side(case, load((folder / case["production"]).resolve(), overrides), file, paired, job)
        actual, finals = [production.step(values) for values in calls][-1]
        arguments, state = production.convert(expected_finals)
    expected |= {f"{name} (final value)": value for name, value in (named(arguments, "") | state).items()}
    actual |= {f"{name} (final value)": value for name, value in finals.items()}
    if sys.argv[1:] and os.environ.get("RANK", "0") == "0":
        torch.save({name: value.detach() for name, value in actual.items()}, sys.argv[1])
    differences = 0
    for name in case["results"]:
        wanted, given = (results[name].detach().double() for results in (expected, actual))
        distance = (wanted - given).abs().nan_to_num(torch.inf).where(wanted != given, 0)
        index = [int(position) for position in torch.unravel_index(distance.argmax(), distance.shape)]
        if float(distance.max()) > case["smallest gap"]:
            print(f"{name}{index}: {wanted[*index]:.10g} in the reference, {given[*index]:.10g} in production")
            differences += 1
    print(f"{differences} of the {len(case['results'])} results that were reported differ")
    return int(differences > 0)
