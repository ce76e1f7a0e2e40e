"""The loop: ask, check, and feed the report back."""

from __future__ import annotations

import itertools
import math
import tokenize
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from structeq.commands import jobs
from structeq.commands.translate.checker import Judgement, judged
from structeq.commands.translate.processes import run_within
from structeq.commands.translate.prompts import USUAL_GOAL, code_in, first_prompt, next_prompt
from structeq.errors import AgentError, CaptureError, InternalError, LimitError, LoadError, OutputError
from structeq.options import Options
from structeq.programs.loading import FilePair
from structeq.report.saving import check_new_file, write_whole

_MAX_DRAFT = 200_000  # characters; a longer one would crowd the reference out of a prompt
_NOT_FOUND = (126, 127)  # a shell's exit statuses


@dataclass(frozen=True)
class Limits:
    rounds: int
    seconds: float  # for each answer, and for each check
    gigabytes: float  # for each check

    def __post_init__(self) -> None:
        for name, value in (("rounds", self.rounds), ("timeout", self.seconds), ("memory", self.gigabytes)):
            if not (isinstance(value, int if name == "rounds" else int | float) and 0 < value < math.inf):
                raise LoadError(f"the value for {name} is {value!r}", fix="give a positive number")


@dataclass(frozen=True)
class Translation:
    """How a translation ended."""

    passed: bool  # whether a candidate was proved, and so written
    rounds: int
    report: str  # on the last candidate
    attempts: Path  # the folder with every prompt, answer and report


def translate_file(
    pair: FilePair,
    agent: str | Sequence[str],
    output: Path,
    goal: str | None,
    limits: Limits,
    force: bool,
    evaluation_mode: bool,
    tell: Callable[[str], None] = lambda news: None,
) -> Translation:
    if not agent or (isinstance(agent, str) and not agent.strip()):
        raise LoadError("the agent's command is empty", fix="give one that reads a prompt and prints code")
    check_new_file(output, pair.files, force)
    options = Options(evaluation_mode=evaluation_mode, timeout=limits.seconds)
    jobs.warm_up()
    draft, inputs = _draft(pair, options, limits.gigabytes, tell)
    check_new_file(output, inputs, force)
    prompt = first = _first_prompt(pair, draft, goal or USUAL_GOAL)
    folder, has_failed = _new_folder(output), False
    judgement = Judgement(False, "")
    for number in range(1, limits.rounds + 1):
        write_whole(folder / f"{number}.prompt.md", prompt, ())
        answer = run_within(agent, prompt, limits.seconds)
        write_whole(folder / f"{number}.answer.md", answer.output, ())
        if answer.status != 0:
            write_whole(folder / f"{number}.report.txt", f"the agent {answer.failure}\n", ())
            if has_failed or answer.status in _NOT_FOUND or (number == limits.rounds and not judgement.report):
                raise AgentError(
                    f"the agent {answer.failure}", fix=f"try it by hand on {folder / f'{number}.prompt.md'}"
                )
            tell(f"round {number}: the agent {answer.failure}")
            has_failed = True
            continue
        code, candidate, has_failed = code_in(answer.output), folder / f"candidate_{number}.py", False
        judgement = Judgement(False, "error: the answer holds no code")
        if code:
            write_whole(candidate, code, ())
            judgement = judged(pair, candidate, options, limits.gigabytes)
        write_whole(folder / f"{number}.report.txt", judgement.report + "\n", ())
        is_imprecise = judgement.report.startswith("equivalent") and not judgement.passed
        tell(
            f"round {number}: {'less precise than the reference' if is_imprecise else judgement.report.splitlines()[0]}"
        )
        if judgement.passed:
            check_new_file(output, inputs, force)
            write_whole(output, code, inputs)
            return Translation(True, number, judgement.report, folder)
        prompt = next_prompt(first, code, judgement.report)
    return Translation(False, limits.rounds, judgement.report, folder)


def _draft(pair: FilePair, options: Options, gigabytes: float, tell: Callable[[str], None]) -> jobs.Written:
    """Its text is empty where there is none to show."""
    if "reference" not in pair.scripts:
        raise LoadError("an agent cannot read a .pt2 archive", fix="give the reference's Python file")
    try:
        draft = jobs.draft(pair, options, gigabytes)
    except (CaptureError, InternalError, LimitError) as error:
        tell(f"the agent gets no draft: {error.cause.splitlines()[0]}")
        return jobs.Written("", pair.files)
    if len(draft.text) > _MAX_DRAFT:
        tell(f"the agent gets no draft: it has {len(draft.text):,} characters")
        return draft._replace(text="")
    return draft


def _first_prompt(pair: FilePair, draft: str, goal: str) -> str:
    with tokenize.open(pair.paths["reference"]) as file:
        settings = "".join(
            f"\n{name} = {value!r}  # overrides the value above" for name, value in pair.overrides.items()
        )
        return first_prompt(file.read() + settings, draft or None, goal)


def _new_folder(output: Path) -> Path:
    """Each translation has its own, so that none overwrites the attempts of another."""
    parent = output.absolute().with_name(f"{output.stem}.attempts")
    folder = next(parent / str(number) for number in itertools.count(1) if not (parent / str(number)).exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise OutputError(f"{folder} cannot be made: {error.strerror}", fix="choose another place") from error
    return folder
