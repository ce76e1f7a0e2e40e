"""Files as people really save them, programs that do not end, and processes that live long."""

import gc
import json
import os
import subprocess
import sys
import threading
import xml.etree.ElementTree as ElementTree

import pytest
import torch

import structeq
from benchmarks.pairs import pairs_in
from structeq.programs.references import registrations
from structeq.runtime import limits, releases

REFERENCE = """import torch
def forward(x):
    return x.tanh() * 2
def get_inputs():
    return [torch.randn(3, requires_grad=True)]
"""
PRODUCTION = """import torch
def forward(x):
    y = x.tanh()
    return 2 * y, y
def backward(y, g):
    return g * (1 - y * y) * {factor}
"""
DATACLASS = """
import dataclasses, typing
@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 3
    kind: "typing.ClassVar[str]" = ""
assert dataclasses.asdict(Config()) == {"width": 3}
"""
SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "coding line": lambda text: ("# coding: latin-1\n" + text.replace("(x):", "(x):  # größe")).encode("latin-1"),
    "non-ASCII names": lambda text: (
        text.replace("(x)", "(größe)").replace("x.", "größe.").replace("y", "隠れ").encode()
    ),
    "tabs and no last newline": lambda text: text.replace("    ", "\t").rstrip().encode(),
    "dataclass": lambda text: (text + DATACLASS).encode(),
    "main guard": lambda text: (text + "if __name__ == '__main__':\n    raise SystemExit(1)\n").encode(),
    "argparse": lambda text: (text + "import argparse\nargparse.ArgumentParser().parse_args()\n").encode(),
    "prints": lambda text: text.replace("    return", "    print(torch.ones(1)); return").encode(),
}
PLACED_AT = {
    "spaces": ("my models/the reference.py", "my models/v2 (final).py"),
    "non-ASCII": ("模型/référence.py", "模型/größe.py"),
    "one name in two folders": ("old/model.py", "new/model.py"),
    "names of other modules": ("torch_/random.py", "torch_/json.py"),
    "package": ("package/__init__.py", "package/inner.py"),
}


def saved(folder, names, factor, encode=str.encode):
    paths = [folder / name for name in names]
    for path, text in zip(paths, (REFERENCE, PRODUCTION.format(factor=factor))):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(encode(text))
    return paths


def assert_reads_as_a_clean_pair(folder, names, encode=str.encode):
    assert structeq.compare_files(*saved(folder, names, 2, encode)).verdict == "equivalent"
    report = structeq.compare_files(*saved(folder, names, 3, encode))
    place = report.to_dict()["divergences"][0]["production"]
    assert place["file"].endswith(names[1]) and place["source"].endswith("* 3")
    assert place["source"].strip() in str(report)
    ElementTree.parse(report.save_svg(folder / "diff.svg"))
    compile(report.save_repro(folder / "repro.py").read_bytes(), "repro.py", "exec")


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_file_is_saved_does_not_matter(tmp_path, form):
    assert_reads_as_a_clean_pair(tmp_path, ("ref.py", "prod.py"), SAVED_AS[form])


@pytest.mark.parametrize("place", PLACED_AT)
def test_where_a_file_lies_does_not_matter(tmp_path, place):
    assert_reads_as_a_clean_pair(tmp_path, PLACED_AT[place])


def test_a_file_in_a_package_imports_relatively(write):
    write("package/__init__.py", "")
    write("package/sizes.py", "FACTOR = 2")
    production = write("package/prod.py", "from .sizes import FACTOR\nforward = lambda x: FACTOR * x.tanh()")
    assert structeq.compare_files(write("ref.py", REFERENCE), production).verdict == "equivalent"


def test_a_sibling_hides_an_installed_package_of_its_name(write):
    write("pluggy.py", "FACTOR = 2")
    installed = sys.modules["pluggy"]
    production = write("prod.py", "from pluggy import FACTOR\nforward = lambda x: FACTOR * x.tanh()")
    assert structeq.compare_files(write("ref.py", REFERENCE), production).verdict == "equivalent"
    assert sys.modules["pluggy"] is installed


@pytest.mark.slow
def test_quotes_and_markup_in_a_path_stay_text(tmp_path):
    folder = tmp_path / 'it\'s """ <b> & [red] {x} \\N'
    report = structeq.compare_files(*saved(folder, ("ref.py", "<i>'prod'.py"), 3))
    assert "<i>'prod'.py" in str(report)
    assert "<i>'prod'.py" in "".join(ElementTree.parse(report.save_svg(tmp_path / "diff.svg")).getroot().itertext())
    replay = subprocess.run([sys.executable, report.save_repro(tmp_path / "repro.py")], capture_output=True, text=True)
    assert replay.returncode == 1 and "x.grad" in replay.stdout, replay.stderr


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3, 1), (1, 3), (0,), (0, 3), (3, 0)], ids=str)
def test_degenerate_shapes(shape):
    def verdict(production):
        inputs = [torch.randn(shape, requires_grad=True)]
        return structeq.compare(lambda x: (x * (x + 1)).sum(-1), production, inputs).verdict

    assert verdict(lambda x: (x * x).sum(-1) + x.sum(-1)) == "equivalent"
    assert verdict(lambda x: (x * x).sum(-1) + x.sum(-1) * 2) == ("equivalent" if 0 in shape else "different")


@pytest.mark.parametrize(
    ("production", "words"),
    [
        ("def forward(x):\n    while True:\n        pass\n", "got no further"),
        ("pass\nwhile True: pass\n", "got no further"),
        ("def forward(x):\n    while True:\n        try: x = x + 1\n        except Exception: pass\n", "500 ops"),
        ("def forward(x):\n    n = int(x[0])\n    while True: x = x + 1\n", "500 ops"),
    ],
)
def test_an_endless_loop_is_an_error_with_its_line(write, monkeypatch, production, words):
    monkeypatch.setattr(limits, "MAX_OPS", 500)
    monkeypatch.setattr(limits, "MAX_IDLE_SECONDS", 2)
    files = write("ref.py", REFERENCE), write("prod.py", production)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach the main thread only")
    with pytest.raises(structeq.StructeqError, match=rf"(?s){words}.*prod\.py:[34]"):
        structeq.compare_files(*files)


def test_a_search_that_would_not_fit_is_not_begun():
    report = structeq.compare(lambda x: x[:, None] * x, lambda x: x[:, None] + x, [torch.randn(1 << 20)])
    assert report.verdict == "different" and "too large" in str(report)


def test_a_program_without_a_graph_does_not_exhaust_memory():
    def program(x):
        return (x[:, None] * x[x > -10]).sum()

    report = structeq.compare(program, lambda x: 2 * program(x), [torch.randn(1 << 20)])
    assert report.verdict == "unknown" and "too large" in str(report)


def test_a_short_program_on_a_huge_tensor_is_not_run():
    report = structeq.compare(lambda x: x * 2, lambda x: x * 3, lambda: [torch.randn(100_000_000)])
    assert report.verdict == "different" and "too large" in str(report)


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_hash_seed_does_not_change_a_report(tmp_path):
    pairs = []
    for number, pair in enumerate(list(pairs_in("algebraic/rmsnorm"))[:2] + list(pairs_in("algebraic/softmax"))[:1]):
        (tmp_path / str(number)).mkdir()
        pairs.append([str(path) for path in pair.write(tmp_path / str(number))])
    script = f"import json, structeq; print(json.dumps([structeq.compare_files(*p).to_dict() for p in {pairs}]))"
    first, second = (json.loads(python("-c", script, PYTHONHASHSEED=seed).stdout) for seed in ("1", "2"))
    assert first == second and {report["verdict"] for report in first} == {"equivalent", "different"}


def test_many_comparisons_leave_nothing_behind(tmp_path):
    def after(count):
        for number in range(count):
            structeq.compare_files(*saved(tmp_path, ("ref.py", "prod.py"), 2 + number % 2))
        gc.collect()
        return len(gc.get_objects()), (len(sys.modules), list(sys.path), len(registrations()), threading.active_count())

    (objects, state), (later_objects, later_state) = after(4), after(20)
    assert later_state == state and later_objects - objects < 100


@pytest.mark.parametrize(("version", "warns"), [("2.10.0", True), ("2.16.0+cu132", False), ("2.17.0a0+git1", True)])
def test_an_untested_torch_gets_a_warning(monkeypatch, recwarn, version, warns):
    monkeypatch.setattr(torch, "__version__", version)
    releases.warn_if_untested()
    assert any(version in str(warning.message) for warning in recwarn) == warns


@pytest.mark.slow
def test_a_missing_private_api_is_a_clear_error(tmp_path):
    script = "import torch._dynamo; del torch._C._current_autograd_node; from structeq.cli import main; main()"
    outcome = python("-c", script, "compare", *saved(tmp_path, ("ref.py", "prod.py"), 2))
    assert outcome.returncode == 2 and "_current_autograd_node" in outcome.stderr and "Traceback" not in outcome.stderr
