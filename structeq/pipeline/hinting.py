"""Trying a proof with the programs' hints, and then with fewer, so that a hint never costs a proof."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from structeq.ir.findings import Case, Obstacle
from structeq.ir.graph import Table
from structeq.logic.prover import Proof
from structeq.options import Options
from structeq.pipeline.cut_points import Pair, hinted_pairs, with_pairs
from structeq.pipeline.lemma_calls import LemmaCalls, Reading
from structeq.pipeline.proving import Attempt, Disputed, Support, attempt_proof, matched, undisputed_attempt

_MAX_ROUNDS = 3  # of dropping the cut points that are not proved, and proving the others without them


class _Try(NamedTuple):
    reading: Reading
    attempt: Attempt
    notes: list[str]
    uses_hints: bool


class Hinted:
    """The proofs of one comparison."""

    def __init__(self, options: Options, seems_wrong: Callable[[Case], bool] | None) -> None:
        self._options, self._seems_wrong, self._calls = options, seems_wrong, LemmaCalls(options)

    def attempt(self, case: Case, on_match: Callable[[Attempt], None]) -> Attempt:
        """The attempt is always about the programs' own graphs. Hints add to it a proof, or why they gave none."""
        if not (case.reference.hints or case.production.hints):
            return attempt_proof(case, self._options, on_match, self._seems_wrong)
        if reason := self._reason_to_ignore_hints(case):
            return dataclasses.replace(
                attempt_proof(case, self._options, on_match), notes=[f"no hint is used: {reason}"]
            )
        first = matched(case)
        on_match(first)
        try:
            return self._with_hints(first)
        except Disputed as dispute:
            assert dispute.attempt.proof is not None
            unproved = first.matching.unmatched
            entries = [dataclasses.replace(entry, results=unproved) for entry in dispute.attempt.proof.open]
            return dataclasses.replace(first, proof=Proof(open=entries))

    def _reason_to_ignore_hints(self, case: Case) -> str | None:
        if self._options.level == "structural":
            return "hints need algebra, which --level structural leaves out"
        tables = (
            n.op.value for graph in (case.reference, case.production) for n in graph.nodes if isinstance(n.op, Table)
        )
        if any(not table.is_meta and bool((table != table).any()) for table in tables):
            return "a fixed tensor holds a NaN"
        return None

    def _with_hints(self, first: Attempt) -> Attempt:
        case = first.case
        with_lemmas = self._calls.read(case.reference, case.production)
        tries: list[_Try] = []
        for hinted in self._tries(case, with_lemmas if with_lemmas.used and not first.level else None):
            tries.append(hinted)
            if hinted.attempt.level:
                break
        fullest, last = tries[0], tries[-1]
        if not last.attempt.level:
            obstacles = [*with_lemmas.obstacles, *_unmet_premises(fullest.reading, fullest.attempt)]
            return dataclasses.replace(
                last.attempt, notes=fullest.notes, hint_obstacles=obstacles, with_hints=fullest.attempt
            )
        notes = [*fullest.notes, *(f"{entry.reason}. It is not used" for entry in with_lemmas.obstacles)]
        if first.level or not last.uses_hints:
            return dataclasses.replace(first if first.level else last.attempt, notes=notes)
        support = Support([last.attempt])
        support.add(last.reading.support)
        return dataclasses.replace(first, notes=notes, support=support)

    def _tries(self, case: Case, with_lemmas: Reading | None) -> Iterator[_Try]:
        """The last is without any hint."""
        for reading in filter(None, (with_lemmas, Reading(case))):
            pairs, notes = hinted_pairs(reading.case.reference, reading.case.production)
            kept, attempt = self._proved_among(pairs, reading.case)
            notes += _about([pair for pair in pairs if pair not in kept])
            if attempt is not None:
                yield _Try(reading, attempt, notes, uses_hints=True)
            yield _Try(reading, undisputed_attempt(reading.case, self._options), notes, uses_hints=bool(reading.used))

    def _proved_among(self, pairs: list[Pair], case: Case) -> tuple[list[Pair], Attempt | None]:
        """With an attempt that uses those alone, if there are any."""
        for _ in range(_MAX_ROUNDS):
            if not pairs:
                break
            attempt = undisputed_attempt(with_pairs(case.reference, case.production, pairs), self._options)
            proved = set(attempt.proved)
            if all(pair.result in proved for pair in pairs):
                return pairs, attempt
            pairs = [pair for pair in pairs if pair.result in proved]
        return [], None


def _about(unproved: Sequence[Pair]) -> Iterator[str]:
    for name in dict.fromkeys(pair.name for pair in unproved):
        first, *others = (pair for pair in unproved if pair.name == name)
        more = f", and neither were {len(others)} more like it" if others else ""
        yield f"{first.description} was not proved{more}. What is not proved is not used"


def _unmet_premises(reading: Reading, attempt: Attempt) -> list[Obstacle]:
    unmet = (entry for result, entry in reading.premises.items() if result not in attempt.proved)
    return [
        Obstacle(
            f"the lemma for {call.name} is proved for numbers only, and its {name} may hold a NaN or an infinity here",
            "move the code that deals with those into both functions, or rule such inputs out with RANGES",
            call.site.frame.excerpt() if call.site.frame else None,
        )
        for call, name in {call.frame: (call, name) for call, name in reversed(list(unmet))}.values()
    ]
