"""Reading a library's table of ops, and writing each op as a pair of files.

A table has `sizes`, `inputs` (an expression for each usual argument), `ranges`, and groups of ops. `modules` says from
where each group is imported. `preamble` is code at the top of both files, `defaults` has keys for every op, and
`is_whole` says that the table should have all public ops of those modules.

The keys of an op, of which only `call` and `reference` are needed:

    call, reference   expressions of the arguments and of `op`. The reference can use all of `references.py`
    naive             a function of the library's own, which the reference calls as `naive`
    module            for a class, the arguments of its constructor. Both sides then see the instance as `op`
    instance          in place of `module` and of an imported op, an expression that makes the instance
    change            a statement with which production's constructor changes it
    path              the op's dotted name, where it is not its key in the group's module
    like              an earlier op, from which it takes the keys that it lacks
    sizes, inputs, ranges   in place of the table's
    half              inputs that the op takes only in 16 bits
    donated, mesh, placements, forward_only   as in a pair of files
    always_tuned      `--untuned` leaves it alone
    skip              why it has no pair
"""

import ast
import importlib
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent

_UNTUNED = """
import gc, triton
for thing in gc.get_objects():
    if issubclass(type(thing), triton.runtime.Autotuner):
        thing.configs = thing.configs[:1]
"""
_FUNCTION = """
def forward({arguments}):
    return {body}
"""
_MODULE = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.op = {instance}
        {change}

    def forward(self, {arguments}):
        op = self.op
        return {body}
"""


@dataclass(frozen=True)
class Op:
    name: str
    path: str
    spec: dict

    @property
    def inputs(self) -> dict[str, str]:
        trees = (ast.parse(self.spec[key]) for key in ("call", "reference"))
        used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
        examples = {name: example for name, example in self.spec["inputs"].items() if name in used}
        return examples | {name: f"halved({examples[name]})" for name in self.spec.get("half", ())}

    def write(self, folder: Path, is_untuned: bool) -> tuple[Path, Path]:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(HERE / "references.py", folder / "references.py")
        (folder / "ref.py").write_text(self._reference())
        (folder / "prod.py").write_text(self._production(is_untuned))
        return folder / "ref.py", folder / "prod.py"

    def _reference(self) -> str:
        lines = ["from references import *", self.spec["preamble"]]
        if "module" in self.spec:
            lines.append(_import(self.path, "op"))
        if "naive" in self.spec:
            lines.append(_import(self.spec["naive"], "naive"))
        ranges = (f"{name!r}: ({bounds})" for name, bounds in self.spec["ranges"].items() if name in self.inputs)
        lines.append(f"RANGES = {{{', '.join(ranges)}}}")
        examples = f"def get_inputs():\n    return [{', '.join(self.inputs.values())}]\n"
        return self._source(lines, self.spec["reference"]) + "\n\n" + examples

    def _production(self, is_untuned: bool) -> str:
        lines = ["import torch", self.spec["preamble"]]
        if "instance" not in self.spec:
            lines.append(_import(self.path, "op"))
        if is_untuned and not self.spec.get("always_tuned"):
            lines.append(_UNTUNED)
        if "mesh" in self.spec:
            lines += ["from torch.distributed.tensor import Partial, Replicate, Shard"]
            lines += [f"MESH = {self.spec['mesh']}", f"PLACEMENTS = {self.spec['placements']}"]
        if "donated" in self.spec:
            lines.append(f"DONATED = {self.spec['donated']}")
        return self._source(lines, self.spec["call"], self.spec.get("change", ""))

    def _source(self, header: list[str], body: str, change: str = "") -> str:
        sizes = [f"{name} = {size}" for name, size in self.spec["sizes"].items()]
        instance = f"op({self.spec['module']})" if "module" in self.spec else self.spec.get("instance")
        template = _MODULE if instance else _FUNCTION
        program = template.format(arguments=", ".join(self.inputs), body=body, instance=instance, change=change)
        return "\n".join([*header, *sizes, "", program])


def _import(path: str, alias: str) -> str:
    home, _, name = path.rpartition(".")
    return f"from {home} import {name} as {alias}"


class Table:
    def __init__(self, library: str) -> None:
        table = tomllib.loads((HERE / f"{library}.toml").read_text())
        self._whole_modules = list(table["modules"].values()) if table.get("is_whole") else []
        defaults = {"preamble": table.get("preamble", "")} | table.get("defaults", {})
        self.ops = []
        for group, home in table["modules"].items():
            specs = table[group]
            for name, own in specs.items():
                spec = specs[name] = specs.get(own.get("like"), defaults) | own
                merged = {key: table.get(key, {}) | spec.get(key, {}) for key in ("sizes", "inputs", "ranges")}
                self.ops.append(Op(name, own.get("path", f"{home}.{name}"), spec | merged))

    def missing(self) -> list[str]:
        """The public ops that have no entry. This imports the library, so nothing may be compared after it."""
        public = []
        for module in map(importlib.import_module, self._whole_modules):
            own = [name for name, thing in vars(module).items() if _is_a_function_of(module.__name__, thing)]
            public += getattr(module, "__all__", own)
        return sorted(set(public) - {op.name for op in self.ops})


def _is_a_function_of(module: str, thing: object) -> bool:
    return callable(thing) and not isinstance(thing, type) and getattr(thing, "__module__", None) == module
