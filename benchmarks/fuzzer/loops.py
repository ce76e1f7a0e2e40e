"""From a seed to three programs around a long loop: in a kernel, in Python, or as its closed form.

Each loop walks over the rows of `X` and `G` in tiles `x` and `g`. It carries `a`, `b` and `c`, some from `H`.
"""

import dataclasses
import functools
import random
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.fuzzer.nodes import Input
from benchmarks.fuzzer.programs import HAS_TRITON, Setting, Transformation, Trial

ROWS, WIDTH = 3, 4
LOWEST = 'float("-inf")'


@dataclass(frozen=True)
class Recurrence:
    starts: dict[str, str]
    steps: Sequence[Sequence[str]]  # the spellings of each statement
    result: str = "a"
    closed: str | None = None  # the result at the end, from all tiles along the second axis
    padding: str = "0.0"  # of `X`


_SINCE = "(G.sum(1, keepdim=True) - G.cumsum(1))"
RECURRENCES = {
    "sum": Recurrence(
        {"a": "h"}, [["a = a + x * g", "a = g * x + a", "a = a - (0 - x) * g"]], "a", "H + (X * G).sum(1)"
    ),
    "maximum": Recurrence(
        {"a": LOWEST}, [["a = maximum(a, x + g)", "a = maximum(g + x, a)"]], "a", "(X + G).amax(1)", LOWEST
    ),
    "two sums": Recurrence(
        {"a": "0.0", "b": "h"},
        [["a = a + x", "a = x + a"], ["b = b + a * g", "b = g * a + b"]],
        "b",
        "H + (X.cumsum(1) * G).sum(1)",
    ),
    "delay": Recurrence(
        {"a": "0.0", "b": "h"},
        [["a = a + (x - b) * g", "a = a + x * g - b * g"], ["b = x"]],
        "a",
        "((X - torch.cat([H[:, None], X[:, :-1]], 1)) * G).sum(1)",
    ),
    "gate": Recurrence(
        {"a": "h"},
        [["a = exp(g) * a + x", "a = x + a * exp(g)"]],
        "a",
        f"H * G.sum(1).exp() + ({_SINCE}.exp() * X).sum(1)",
    ),
    "softmax": Recurrence(
        {"a": "0.0", "b": "0.0", "c": LOWEST},
        [
            ["top = maximum(c, x)", "top = maximum(x, c)"],
            ["a = a * exp(c - top) + exp(x - top) * g", "a = g * exp(x - top) + exp(c - top) * a"],
            ["b = b * exp(c - top) + exp(x - top)", "b = exp(x - top) + exp(c - top) * b"],
            ["c = top"],
        ],
        "a / b",
        "(X.softmax(1) * G).sum(1)",
        LOWEST,
    ),
    "network": Recurrence({"a": "h"}, [["a = sin(a * g + x)", "a = sin(x + g * a)", "a = sin((a + 1) * g + x - g)"]]),
    "two states": Recurrence(
        {"a": "h", "b": "1.0"},
        [
            ["a = sin(x + b) * 0.5 + a * 0.5", "a = (a + sin(b + x)) * 0.5"],
            ["b = sin(a - b * g)", "b = sin(a + b * -g)"],
        ],
        "a * b",
    ),
}
_EDITS = [
    (r" \+ ", " - "),
    (r" \* ", " + "),
    (r"\bx\b", "g"),
    (r"\bg\b", "x"),
    (r"\bx\b", "(x * 1.001)"),
    (r"\ba\b", "h"),
    (r"\bb\b", "a"),
    (r"\bc\b", "top"),
    (r"\btop\b", "x"),
    ("maximum", "minimum"),
]


@dataclass(frozen=True)
class Loop:
    starts: dict[str, str]
    steps: Sequence[str]
    result: str
    padding: str
    trips: int
    length: int  # of a row
    tile: str = "t"  # that a trip reads
    first: int = 0
    stop: int = 0  # relative to the number of trips
    is_causal: bool = False  # so each row makes one trip more than the row before
    stores: bool = False  # `a`, in each trip

    def in_python(self, name: str = "forward") -> str:
        states, padding = ", ".join(self.starts), self.trips * WIDTH - self.length
        kept = [f"{own} = where(t < stop, {own}, old_{own})" for own in self.starts] * self.is_causal
        body = [
            f"x, g = X[:, {self.tile}], G[:, {self.tile}]",
            *[f"old_{own} = {own}" for own in self.starts] * self.is_causal,
            *self.steps,
            *kept,
            *["stored.append(a * (t < stop))" if self.is_causal else "stored.append(a)"] * self.stores,
        ]
        stored = f"torch.stack([h * 0] * {self.first} + stored + [h * 0] * {-self.stop}, 1)"
        return _function(
            f"def {name}(X, G, H):",
            _tiled(padding, self.padding),
            "from torch import exp, maximum, minimum, sin, where",
            f"h, stored, stop = H, [], torch.arange({ROWS})[:, None] + {self.trips + self.stop - ROWS + 1}",
            f"{states} = {', '.join(_start(own, 'torch.full_like(h, {})') for own in self.starts.values())}",
            _function(f"for t in range({self.first}, {self.trips + self.stop}):", *body),
            f"return [{self.result}{f', {stored}' * self.stores}]",
        )

    def in_a_kernel(self) -> str:
        """The judge runs its twin, which is the same statements unrolled by Python."""
        stop = f"{self.trips + self.stop}{f' - {ROWS - 1} + row' * self.is_causal}"
        loads = f"row * {self.length} + at, at < {self.length}"
        body = [
            f"at = ({self.tile}) * {WIDTH} + lanes",
            f"x, g = tl.load(X + {loads}, {self.padding}), tl.load(G + {loads}, 0.0)",
            *(re.sub(r"\b(exp|maximum|minimum|sin|where)\(", r"tl.\1(", step) for step in self.steps),
            *[f"tl.store(STORED + (row * {self.trips} + t) * {WIDTH} + lanes, a)"] * self.stores,
        ]
        full = f"tl.full([{WIDTH}], {{}}, tl.float32)"
        kernel = _function(
            "@triton.jit\ndef kernel(X, G, H, OUT, STORED):",
            f"row, lanes = tl.program_id(0), tl.arange(0, {WIDTH})",
            f"h = tl.load(H + row * {WIDTH} + lanes)",
            *(f"{name} = {_start(start, full)}" for name, start in self.starts.items()),
            _function(f"for t in range({self.first}, {stop}):", *body),
            f"tl.store(OUT + row * {WIDTH} + lanes, {self.result})",
        )
        launch = _function(
            "def forward(X, G, H):",
            f"out, stored = torch.empty_like(H), H.new_zeros({ROWS}, {self.trips}, {WIDTH})",
            f"kernel[({ROWS},)](X, G, H, out, stored)",
            f"return [out{', stored' * self.stores}]",
        )
        return "\n".join(["import triton, triton.language as tl", kernel, launch, self.in_python("twin")])


def _function(header: str, *lines: str) -> str:
    return header + "\n" + textwrap.indent("\n".join(line.rstrip() for line in lines), "    ") + "\n"


def _start(value: str, filled: str) -> str:
    return value if "h" in value else filled.format(value)


def _tiled(padding: int, value: str) -> str:
    tiles = f"F.pad({{}}, (0, {padding}), value={{}}).view({ROWS}, -1, {WIDTH})"
    return f"X, G = {tiles.format('X', value)}, {tiles.format('G', 0)}"


def generate(seed: int) -> Trial:
    chance = random.Random(seed)
    name, recurrence = chance.choice(list(RECURRENCES.items()))
    in_a_kernel, trips = HAS_TRITON and chance.random() < 0.5, chance.choice([11, 12, 17, 24, 40])
    is_closed = recurrence.closed is not None and chance.random() < 0.6
    plain = Loop(
        recurrence.starts,
        [spellings[0] for spellings in recurrence.steps],
        recurrence.result,
        recurrence.padding,
        trips,
        trips * WIDTH - chance.choice([0, 0, 1, 3]),
        is_causal=not is_closed and chance.random() < 0.25,
        stores=not is_closed and chance.random() < 0.4,
    )
    if not is_closed and recurrence.padding != LOWEST and chance.random() < 0.2:
        plain = dataclasses.replace(plain, tile=f"{trips - 1} - t")
    written = Loop.in_a_kernel if in_a_kernel else Loop.in_python
    if is_closed:
        tiles = _tiled(trips * WIDTH - plain.length, plain.padding)
        reference = _function("def forward(X, G, H):", tiles, f"return [{recurrence.closed}]")
    else:
        reference = written(plain) if chance.random() < 0.7 else plain.in_python()
    respelled = dataclasses.replace(plain, steps=[chance.choice(spellings) for spellings in recurrence.steps])
    slip, faulty = chance.choice(list(_slips(respelled, chance).items()))
    has_gradients = not in_a_kernel and recurrence.padding != LOWEST and chance.random() < 0.6
    shapes = {"X": plain.length, "G": plain.length, "H": WIDTH}
    inputs = [Input(own, (ROWS, length), requires_grad=has_gradients) for own, length in shapes.items()]
    steps = [Transformation("closed form" if is_closed else "lockstep", name)]
    family = "kernel loop" if in_a_kernel else "Python loop"
    return Trial(family, Setting(inputs), reference, written(respelled), written(faulty), steps, slip)


def _slips(loop: Loop, chance: random.Random) -> dict[str, Loop]:
    changed, last = functools.partial(dataclasses.replace, loop), loop.trips - 1
    state, is_reversed = chance.choice(list(loop.starts)), loop.tile != "t"
    slips = {
        "no first trip": changed(first=1),
        "no last trip": changed(stop=-1),
        "another start": changed(starts=loop.starts | {state: chance.choice(["0.0", "1.0", "-1e3", "h * 2"])}),
        "other padding": changed(padding=chance.choice(["0.0", "1.0", "-9.0"])),
        "another order": changed(tile="t" if is_reversed else f"{last} - t"),
        "statements swapped": changed(steps=[*loop.steps[:-2], *loop.steps[:-3:-1]]),
        "other trip counts": changed(is_causal=not loop.is_causal),
    }
    for where, trip in {"first": 0, "second": 1, "middle": chance.randrange(2, last), "last": last}.items():
        sidestep = 1 if trip == last * is_reversed else -1
        slips[f"the {where} trip reads another tile"] = changed(tile=f"{loop.tile} + (t == {trip}) * {sidestep}")
        slips[f"an edit in the {where} trip"] = changed(steps=_edited(loop.steps, chance, trip))
    return slips | {f"edit {number}": changed(steps=_edited(loop.steps, chance)) for number in range(3)}


def _edited(steps: Sequence[str], chance: random.Random, trip: int | None = None) -> list[str]:
    while True:
        place, (pattern, replacement) = chance.randrange(len(steps)), chance.choice(_EDITS)
        target, right = steps[place].split(" = ")
        if (matches := list(re.finditer(pattern, right))) and (target, replacement) != ("top", "top"):
            match = chance.choice(matches)
            wrong = right[: match.start()] + replacement + right[match.end() :]
            if trip is not None:
                wrong = f"({wrong}) if t == {trip} else ({right})"
            return [*steps[:place], f"{target} = {wrong}", *steps[place + 1 :]]
