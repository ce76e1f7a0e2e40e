"""What an agent is told, and finding the code in what it answers."""

from __future__ import annotations

import re
import textwrap

USUAL_GOAL = "Make it faster and use less memory, and keep it readable."

_RULES = """\
Write the production version of a PyTorch reference: one Python file with an explicit forward and backward.
A verifier will try to prove that it gives the reference's outputs and gradients for all inputs of the example shapes.

The file defines either the functions below, or a class `ModelNew(torch.nn.Module)` that has them as methods, takes
the reference's constructor arguments, and has its parameter and buffer names.

    forward(*inputs) -> (outputs, saved)      # runs without autograd; `saved` is any Python object
    backward(saved, *grad_outputs) -> grads   # one argument for each output that requires grad

`grads` is a dict keyed by argument and parameter names, or a tuple with one entry for each input.

Rules:
- Use PyTorch, and Triton kernels if they help. Do not use autograd, and do not import the reference or structeq.
- Keep the shapes and dtypes of all results. Overwrite an input only where the reference does.
- Draw the same random numbers in the same order.
- Be as precise as the reference: do not round to or accumulate in a narrower type, or drop a guard against overflow.
- Do not declare DONATED, PLACEMENTS or PINNED, and do not waive anything in a comment.
- `convert_inputs`, `convert_state_dict` and `convert_outputs` may change the layout of tensors, and compute nothing.
- Answer with the whole file, in one fenced code block."""

_FENCED = re.compile(
    r"^[ \t]*(`{3,}|~{3,})[ \t]*(\S*)[^\n]*\n(.*?)(?:^[ \t]*\1[`~]*[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def first_prompt(reference: str, draft: str | None, goal: str) -> str:
    sections = [_RULES, f"# Goal\n\n{goal}", f"# The reference\n\n{_fenced(reference, 'python')}"]
    if draft is not None:
        sections.append(f"# A draft that is proved correct, to start from\n\n{_fenced(draft, 'python')}")
    return "\n\n".join(sections) + "\n"


def next_prompt(first: str, code: str, report: str) -> str:
    """The agent may remember nothing, so each prompt is whole."""
    answer = f"# Your last answer\n\n{_fenced(code, 'python')}\n\n" if code else ""
    return (
        f"{first}\n{answer}# What the verifier said\n\n{_fenced(report, 'text')}\n\nSend the corrected file, whole.\n"
    )


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def code_in(answer: str) -> str:
    """The last fenced block that defines a program, or else the longest. Without fences, the whole answer."""
    answer = _ESCAPES.sub("", answer).replace("\r\n", "\n")
    answer = re.sub(r"\A\s*<think>.*?</think>", "", answer, flags=re.DOTALL)
    blocks = [textwrap.dedent(block[3]) for block in _FENCED.finditer(answer)]
    programs = [block for block in blocks if re.search(r"def forward", block)]
    code = programs[-1] if programs else max(blocks, key=len, default=answer)
    return code.strip("\n") + "\n" if code.strip() else ""
