"""The flags that several commands share."""

from __future__ import annotations

import ast
import re
from typing import Any

import click

from structeq.options import STAGES


def _parse_overrides(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not equals or not all(part.isidentifier() for part in name.strip().split(".")):
            raise click.BadParameter(f"{item!r} is not of the form NAME=VALUE")
        try:
            overrides[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            overrides[name.strip()] = text
    return overrides


def _parse_ranges(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    ranges = {}
    for item in items:
        if (parts := re.fullmatch(r"([\w.]+)=(\d+)\.\.(\d+)(?::(\d+))?", item.replace(" ", ""))) is None:
            raise click.BadParameter(f"{item!r} is not of the form NAME=LOW..HIGH or NAME=LOW..HIGH:STEP")
        ranges[parts[1]] = [int(number) for number in parts.groups("1")[1:]]
    return ranges


with_option = click.option(
    "--with", "with_files", multiple=True, metavar="FILE", help="Import FILE too, for the references that it registers."
)
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_overrides,
    help="Override a constant, such as a size, or the default of a dataclass field.",
)
pin_option = click.option(
    "--pin", multiple=True, metavar="NAME", help="Keep an input, parameter or buffer at its example's value."
)
gpu_option = click.option("--gpu", metavar="NAME", help="Run as if on this GPU, such as A100.")
stage_option = click.option(
    "--compiled-stage",
    type=click.Choice(STAGES),
    default="triton",
    show_default=True,
    help="Stop production's torch.compile at this stage.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the report as JSON, alone on standard output."
)
force_option = click.option("--force", is_flag=True, help="Overwrite the output file.")
forward_only_option = click.option("--forward-only", is_flag=True, help="Leave the backward pass out.")
eval_option = click.option("--eval", "evaluation_mode", is_flag=True, help="Put modules in evaluation mode.")
timeout_option = click.option("--timeout", type=float, metavar="SECONDS", help="Stop after this long.")
memory_option = click.option(
    "--memory",
    type=float,
    metavar="GB",
    help="Stop at this much memory.  [default: 80% of the machine's or container's]",
)


vary_option = click.option(
    "--vary",
    multiple=True,
    metavar="NAME=LOW..HIGH",
    callback=_parse_ranges,
    help="Check a constant over a range. With :STEP after it, only its multiples.",
)
