"""Reading the cases: each is a correct pair of files, and edits that make faults, drifts and large pairs of it."""

import shutil
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

CASES = Path(__file__).resolve().parent / "cases"
KINDS = ("correct", "fault", "drift", "large", "large-fault")


@dataclass(frozen=True)
class Pair:
    case: Path
    kind: str
    level: str
    edit: dict = field(default_factory=dict)  # of prod.py
    enlargement: dict = field(default_factory=dict)  # of ref.py

    @property
    def name(self) -> str:
        parts = [
            f"{self.case.parent.name}/{self.case.name}",
            "large" if self.enlargement else "",
            self.edit.get("name"),
        ]
        return ":".join(part for part in parts if part)

    @property
    def edited_lines(self) -> range:
        before, _, _ = (self.case / "prod.py").read_text().partition(self.edit["old"])
        first = before.count("\n") + 1
        return range(first, first + len(self.edit["new"].rstrip("\n").split("\n")))

    def write(self, folder: Path) -> tuple[Path, Path]:
        for source in self.case.glob("*.py"):
            shutil.copyfile(source, folder / source.name)
        for name, edit in (("ref.py", self.enlargement), ("prod.py", self.edit)):
            if edit:
                text = (folder / name).read_text()
                if text.count(edit["old"]) != 1:
                    raise ValueError(f"{self.name}: {edit['old']!r} must occur exactly once in {name}")
                (folder / name).write_text(text.replace(edit["old"], edit["new"]))
        return folder / "ref.py", folder / "prod.py"


def pairs_in(*selections: str) -> Iterator[Pair]:
    """Every pair of the cases under the given groups, cases (`steps/llama`) or folders."""
    for selection in selections:
        for description in sorted((CASES / selection).rglob("case.toml")):
            case, spec = description.parent, tomllib.loads(description.read_text())
            yield Pair(case, "correct", spec["level"])
            for kind in ("fault", "drift"):
                yield from (Pair(case, kind, spec["level"], edit) for edit in spec.get(kind, []))
            if "large" in spec:
                yield Pair(case, "large", spec["level"], enlargement=spec["large"])
                faults = [fault for fault in spec.get("fault", []) if not fault.get("small_only")]
                yield from (Pair(case, "large-fault", spec["level"], fault, spec["large"]) for fault in faults[:1])
