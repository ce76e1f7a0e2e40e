"""From a seed to three programs whose shapes depend on data: experts, selected rows, or packed sequences.

A task has several spellings. The reference takes one and production another, with a slip in its text.
"""

import random
import re
import textwrap
from typing import NamedTuple

from benchmarks.fuzzer.nodes import Input, Kind
from benchmarks.fuzzer.programs import Setting, Transformation, Trial


class Task(NamedTuple):
    start: str  # of every spelling
    spellings: dict[str, str]  # each leaves its result in `y`


EXPERTS = Task(
    "k, flat, y = ids.shape[1], ids.flatten(), torch.zeros_like(x)",
    {
        "dense": "y = sum(f(x @ w[e]) * (gate * (ids == e)).sum(1, keepdim=True) for e in range(len(w)))",
        "gathered": "y = (f(torch.einsum('td,tkdo->tko', x, w[ids])) * gate[..., None]).sum(1)",
        "where": """
            for e in range(len(w)):
                token, slot = torch.where(ids == e)
                y = y.index_add(0, token, f(x[token] @ w[e]) * gate[token, slot, None])""",
        "skipping": """
            for e in range(len(w)):
                at = (flat == e).nonzero()[:, 0]
                if at.numel() == 0:
                    continue
                y.index_add_(0, at // k, f(x[at // k] @ w[e]) * gate.flatten()[at, None])""",
        "masks": """
            rows, out = x.repeat_interleave(k, 0), x.new_zeros(len(flat), x.shape[1])
            for e in range(len(w)):
                out[flat == e] = f(rows[flat == e] @ w[e])
            y = (out.view(len(x), k, -1) * gate[..., None]).sum(1)""",
        "split": """
            order = flat.argsort(stable=True)
            parts = x[order // k].split(flat.bincount(minlength=len(w)).tolist())
            out = torch.cat([f(part @ w[e]) for e, part in enumerate(parts)])
            y = (out[order.argsort()].view(len(x), k, -1) * gate[..., None]).sum(1)""",
        "offsets": """
            order, start = flat.argsort(), 0
            for e, end in enumerate(flat.bincount(minlength=len(w)).cumsum(0).tolist()):
                at = order[start:end]
                y, start = y.index_add(0, at // k, f(x[at // k] @ w[e]) * gate.flatten()[at, None]), end""",
        "grouped": """
            order, ends = flat.argsort(), F.one_hot(flat, len(w)).sum(0).cumsum(0)
            owner = (torch.arange(len(flat))[:, None] >= ends).sum(1)
            out = f(torch.einsum('td,tdo->to', x[order // k], w[owner]))
            y = y.index_add(0, order // k, out * gate.flatten()[order, None])""",
    },
)
CAPACITY = Task(
    "first, limit = ids[:, 0], 2\nchosen = F.one_hot(first, len(w))\nplace = chosen.cumsum(0)",
    {
        "masked": """
            kept = chosen * (place <= limit)
            y = sum(f(x @ w[e]) * kept[:, e, None] for e in range(len(w))) * gate[:, :1]""",
        "indexed": """
            slot = place.gather(1, first[:, None])[:, 0] - 1
            kept, slot = slot < limit, slot.clamp(max=limit)
            buffer = x.new_zeros(len(w), limit + 1, x.shape[1]).index_put((first, slot), x, accumulate=True)
            y = f(buffer @ w)[first, slot] * (gate[:, 0] * kept)[:, None]""",
        "one-hot": """
            dispatch = (chosen[..., None] * (place[..., None] - 1 == torch.arange(limit))).to(x.dtype)
            y = torch.einsum('tec,ecd->td', dispatch, f(torch.einsum('tec,td->ecd', dispatch, x) @ w)) * gate[:, :1]""",
    },
)
SELECTION = Task(
    "keep = ids[:, 0] > 0",
    {
        "masked": "y = (f(x @ w[0]) * keep[:, None]).sum(0) / (keep.sum() + 1)",
        "mask": "rows = x[keep]\ny = f(rows @ w[0]).sum(0) / (rows.shape[0] + 1)",
        "nonzero": "at = keep.nonzero().squeeze(1)\ny = f(x.index_select(0, at) @ w[0]).sum(0) / (len(at) + 1)",
        "late": "y = f(x @ w[0])[torch.where(keep)].sum(0) / (int(keep.sum()) + 1)",
        "elements": "y = f(x.masked_select(keep[:, None]).view(-1, x.shape[1]) @ w[0]).sum(0) / (keep.sum() + 1)",
    },
)
PACKED = Task(
    "ends, at = lengths.cumsum(0), torch.arange(len(x))",
    {
        "masked": """
            inside = (at >= (ends - lengths)[:, None]) & (at < ends[:, None])
            y = inside.to(x.dtype) @ f(x @ w[0])""",
        "slices": """
            y = torch.stack([f(x[end - n : end] @ w[0]).sum(0) for n, end in zip(lengths.tolist(), ends.tolist())])""",
        "split": "y = torch.stack([f(part @ w[0]).sum(0) for part in x[: ends[-1]].split(lengths.tolist())])",
        "repeated": """
            owner = torch.arange(len(lengths)).repeat_interleave(lengths)
            y = x.new_zeros(len(lengths), x.shape[1]).index_add(0, owner, f(x[: len(owner)] @ w[0]))""",
        "searched": """
            owner = torch.searchsorted(ends, at, right=True)
            y = x.new_zeros(len(lengths) + 1, x.shape[1]).index_add(0, owner, f(x @ w[0]))[:-1]""",
    },
)
TASKS = {"experts": EXPERTS, "capacity": CAPACITY, "selection": SELECTION, "packed": PACKED}

_FUNCTIONS = ["z", "z.tanh()", "z.exp()", "z * z + 1", "z.relu()", "z.softmax(-1)"]
_SLIPS = [
    (r"\bx @", "x.roll(1, 0) @"),
    (r"\bf\(", "f(1 + "),
    (r"== e\b", ">= e"),
    (r"== e\b", "!= e"),
    (r"w\[e\]", "w[e - 1]"),
    (r"range\(len\(w\)\)", "range(1, len(w))"),
    (r"// k", "% len(x)"),
    (r"order\.argsort\(\)", "order"),
    (r"argsort\((stable=True)?\)", "argsort(descending=True)"),
    (r"flat\.argsort", "flat.flip(0).argsort"),
    (r"\[(at|order), None\]", r"[\1.flip(0), None]"),
    (r"== 0", "<= 1"),
    (r"continue", "break"),
    (r">=", ">"),
    (r"<=", "<"),
    (r" < ", " <= "),
    (r" > ", " >= "),
    (r"\+ 1", "+ 2"),
    (r"- 1\b", ""),
    (r"=limit", "=limit - 1"),
    (r"cumsum\(0\)", "flip(0).cumsum(0).flip(0)"),
    (r"\.tolist\(\)", ".flip(0).tolist()"),
    (r"start:end", "start + 1 : end"),
    (r"end - n :", "end - n + 1 :"),
    (r"right=True", "right=False"),
    (r"\.sum\(0\)", "[1:].sum(0)"),
    (r"\.sum\(0\)", "[:40].sum(0)"),
    (r"\.index_add", ".index_copy"),
    (r"accumulate=True", "accumulate=False"),
    (r"\(lengths\)$", "(lengths.flip(0))"),
    (r"\bkeep(?=[\].)])", "(~keep)"),
]


def generate(seed: int) -> Trial:
    chance = random.Random(seed)
    (family,) = chance.choices(list(TASKS), [5, 1, 2, 2])
    task, rows, experts = TASKS[family], chance.choice([7, 12, 45, 131]), chance.choice([2, 3, 5])
    theirs, own = chance.sample(list(task.spellings), 2)
    count, function, has_gradients = chance.choice([1, 2, 3]), chance.choice(_FUNCTIONS), chance.random() < 0.7
    shapes = {"x": (rows, 3), "w": (experts, 3, 3), "gate": (rows, count)}
    inputs = [Input(name, shape, requires_grad=has_gradients) for name, shape in shapes.items()]
    inputs += [Input("ids", (rows, count), Kind.INT, bound=experts)]
    inputs += [Input("lengths", (experts,), Kind.INT, bound=rows // experts + 1)]

    def body_of(spelling: str) -> str:
        return f"{task.start}\n{textwrap.dedent(task.spellings[spelling]).strip()}"

    def source_of(body: str) -> str:
        lines = f"f = lambda z: {function}\n{body}\nreturn [y]\n"
        return "def forward(x, w, gate, ids, lengths):\n" + textwrap.indent(lines, "    ")

    body = body_of(own)
    places = [(match, new) for pattern, new in _SLIPS for match in re.finditer(pattern, body, re.MULTILINE)]
    match, new = chance.choice(places)
    faulty = body[: match.start()] + match.expand(new) + body[match.end() :]
    sources = map(source_of, (body_of(theirs), body, faulty))
    return Trial(
        family, Setting(inputs), *sources, [Transformation(family, f"{family}: {own}")], f"{match[0]} -> {new}"
    )
