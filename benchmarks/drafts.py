"""Draft the reference of each case, and count the drafts that are proved: `python -m benchmarks.drafts [GROUP]...`"""

import sys

import structeq
from benchmarks.pairs import pairs_in


def main() -> int:
    cases = [pair.case for pair in pairs_in(*sys.argv[1:] or [""]) if pair.kind == "correct"]
    proved = 0
    for case in cases:
        try:
            structeq.draft(case / "ref.py")  # it raises unless the draft is proved
            proved += 1
        except structeq.StructeqError as error:
            print(f"{case.parent.name}/{case.name}: {error}", flush=True)
    print(f"proved {proved}/{len(cases)}")
    return 0 if cases and proved == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
