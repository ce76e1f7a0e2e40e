"""The report as text."""

from __future__ import annotations

from rich.text import Text

from structeq.ir.findings import Counterexample, Divergence, Fix, Gap, Imprecision, Obstacle, Replay
from structeq.ir.graph import GENERATOR
from structeq.ir.printing import name_of
from structeq.report.page import Page, listed, plural
from structeq.report.result import Result

_MAX_INPUTS = 4
_STYLES = {"equivalent": "bold green", "different": "bold red", "unknown": "bold yellow"}
_LEVELS = {
    "structural": "the same operations, rounding at the same points",
    "algebraic": "equal over the real numbers",
}


def headline(result: Result) -> str:
    if result.level == "structural" and result.numerics:
        return "equivalent (structural): the same operations"
    if result.level:
        return f"equivalent ({result.level}): {_LEVELS[result.level]}"
    if result.verdict == "unknown":
        return "unknown: neither proved nor refuted"
    outputs = list(dict.fromkeys(name for entry in result.divergences for name in entry.outputs))
    return f"different in {listed(outputs)}" if outputs else "different"


def render(result: Result) -> Text:
    page = Page()
    page.add(result.verdict, _STYLES[result.verdict], end="")
    page.add(headline(result).removeprefix(result.verdict), "bold")
    for number, divergence in enumerate(result.divergences):
        _divergence(page, divergence, number == 0, "cause" if result.verdict == "different" else "suspect")
    if result.fix:
        _fix(page, result.fix)
    if result.counterexample:
        _counterexample(page, result.counterexample, result.circumstances)
    for obstacle in result.obstacles:
        _obstacle(page, obstacle)
    for entry in result.numerics:
        _imprecision(page, entry)
    page.add("")
    _scope(page, result)
    page.text.rstrip()
    return page.text


def _divergence(page: Page, entry: Divergence, is_first: bool, label: str) -> None:
    page.add("")
    page.add(f"{label}: " if is_first else "also possible: ", "bold red" if is_first else "bold", end="")
    page.add(entry.problem + (f" (at {entry.repeats} places in the graph)" if entry.repeats > 1 else ""), "bold")
    page.excerpt("production", entry.production)
    page.excerpt("reference", entry.reference)
    if entry.formulas and entry.has_formulas_of_its_line and entry.formulas[0] != entry.formulas[1]:
        page.field("expected", entry.formulas[0])
        page.field("computed", entry.formulas[1])
    if (right := entry.last_right) and not entry.is_checked:
        page.field("still right", f"{name_of(right)}, at {right.site.frame}")
    if not is_first:
        page.field("reaches", listed(entry.outputs))


def _fix(page: Page, fix: Fix) -> None:
    page.add("")
    page.add("fix: ", "bold green", end="")
    page.add("with this edit, the programs are proved equivalent at these shapes", "bold")
    for line in fix.diff.splitlines():
        page.add(line, {"-": "red", "+": "green"}.get(line[:1], "dim"))


def _gap(gap: Gap) -> str:
    if gap.result == GENERATOR:
        return "the random generator ends in another state"
    index = f"[{', '.join(map(str, gap.index))}]" if gap.index else ""
    digits = 6 if f"{gap.reference:.3g}" != f"{gap.production:.3g}" else 10
    values = f"{gap.reference:.{digits}g} in the reference, {gap.production:.{digits}g} in production"
    return f"{gap.result}{index} is {values}" + (f" ({gap.count} of {gap.size} differ)" if gap.size > 1 else "")


def _counterexample(page: Page, found: Counterexample, circumstances: str) -> None:
    page.add("")
    page.add("counterexample: ", "bold", end="")
    page.add(found.description + (f", when {circumstances}" if circumstances else ""))
    for name, values in list(found.small_integers.items())[:_MAX_INPUTS]:
        page.field("input", f"{name} = {values}")
    if found.error:
        page.field("raises", found.error.cause)
    if found.gaps:
        more = [f"and {len(found.gaps) - 3} more"] if len(found.gaps) > 3 else []
        page.field("gap", "\n".join([*map(_gap, found.gaps[:3]), *more]))
    if found.replayed:
        page.field(
            "confirmed", ", ".join(filter(None, ("by running both programs in their own dtypes", found.limitation)))
        )
    else:
        page.field("confirmed", f"on the captured graphs only: {found.limitation}")
    if found.is_faint:
        page.field("size", "these are float64's values: in the programs' own dtypes, rounding blurs the gap")
    if found.at_kink:
        page.field("kink", "the programs differ only exactly at a kink or a tie; --ignore-kinks waives this")


def _obstacle(page: Page, entry: Obstacle) -> None:
    page.add("")
    page.add("open: ", "bold yellow", end="")
    page.add(entry.reason, "bold")
    if entry.where:
        page.field("at", entry.where)
    if entry.equation and entry.equation[0] != entry.equation[1]:
        page.field("reference", entry.equation[0])
        page.field("production", entry.equation[1])
    if entry.outputs:
        page.field("reaches", listed(entry.outputs))
    if entry.next_step:
        page.field("next", entry.next_step)


def _imprecision(page: Page, entry: Imprecision) -> None:
    page.add("")
    page.add(f"{entry.kind}: ", "bold yellow", end="")
    page.add(entry.problem, "bold")
    if frame := entry.production.frame:
        page.field("production", frame.excerpt())
    if entry.instead:
        frame = entry.reference.frame if entry.reference else None
        page.field("reference", entry.instead + (f", at {frame.excerpt()}" if frame else ""))


def _replay(replay: Replay) -> str:
    if not replay.ways:
        return f"no: {replay.limitation}"
    sizes = ", ".join(f"{name}={size}" for name, size in replay.sizes.items()) or "these shapes"
    ways = f"{len(replay.ways)} ways of calling" if len(replay.ways) > 1 else "one way of calling"
    return ", ".join(filter(None, (f"both real programs, in {ways}, at {sizes}", replay.limitation)))


def _scope(page: Page, result: Result) -> None:
    inputs = [f"{v.name} {v.meta}" for v in result.variables if v.kind == "input"]
    state = [variable for variable in result.variables if variable.kind != "input"]
    shapes = ", ".join(inputs[:8]) + (f" and {len(inputs) - 8} more" if len(inputs) > 8 else "")
    if state:
        elements = sum(variable.meta.numel for variable in state)
        shapes += f"{'; ' if inputs else ''}{len(state):,} parameters and buffers, {elements:,} elements"
    if all(result.objects):
        kernels = ""
        if result.kernels:
            kernels = f", reading the {plural('kernel', len(result.kernels))} {listed(result.kernels)}"
        page.field("checked", f"{result.objects[1]} against {result.objects[0]}{kernels}")
    if (compiled := result.compiled) and compiled.graphs:
        extent = f"as far as the stage {compiled.stage}" if compiled.stage else "to the end"
        graphs = f"{compiled.graphs} {plural('graph', compiled.graphs)}"
        page.field("compiled", f"{graphs}, by {listed(compiled.backends)}, {extent}")
    if result.signature is not None:
        page.field("shapes", shapes or "no tensor arguments")
    if result.verdict == "equivalent":
        page.field("compared", listed([name for name in result.compared if name != GENERATOR], 10) or "nothing")
    elif proved := [name for name in result.proved if name != GENERATOR]:
        page.field("proved", listed(proved, 10))
    if result.compared and not result.gradients:
        page.field("backward", "no backward was compared")
    if result.replay and result.verdict != "different":
        page.field("replayed", _replay(result.replay))
    if result.samples:
        page.field("samples", result.samples)
    if result.verdict != "different":
        for number, assumption in enumerate(result.assumptions):
            page.field("" if number else "assuming", assumption.text)
    if result.verdict == "equivalent" and not result.passed:
        fix = f"fix each entry, or waive it with `# structeq: accept {result.numerics[0].kind}` on its line"
        page.field("failed", f"numerics are strict: {fix}", "bold red")
    for hint in result.hints:
        page.field("hint", hint)
