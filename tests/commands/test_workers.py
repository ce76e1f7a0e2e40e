"""Whatever the user's code does to its process, the caller gets a report or a clear error."""

import concurrent.futures
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch
from click.testing import CliRunner

import structeq
from structeq.cli import main
from structeq.runtime import limits
from structeq.workers import starting, supervisor

pytestmark = pytest.mark.skipif(not starting.CAN_FORK, reason="the tests reach into workers by forking")

REFERENCE = """
def forward(x):
    return x.tanh() * 2
def get_inputs():
    return [torch.randn(3, requires_grad=True)]
"""
STUBBORN = "import time\nwhile True:\n    try: time.sleep(9)\n    except: pass\n"
DISASTERS = {
    "segfault": ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
    "abort": ("import os; os.abort()", "Aborted"),
    "exit": ("import os; os._exit(0)", "exited with status 0"),
    "allocation": ("hoard = [bytearray(b'x' * 2**25) for _ in range(99)]", "0.3 GB of memory"),
    "no Exception": ("raise GeneratorExit", "GeneratorExit"),
}


@pytest.fixture(autouse=True)
def no_process_is_left(monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE", 0.5)
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


@pytest.fixture
def files(write):
    def write_pair(statement="pass", factor=2, top=""):
        production = f"def forward(x):\n    {statement}\n    return {factor} * x.tanh()\n{top}"
        return write("ref.py", REFERENCE), write("prod.py", production)

    return write_pair


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", DISASTERS)
def test_a_disaster_is_an_error_with_its_line(files, name):
    statement, words = DISASTERS[name]
    with pytest.raises(structeq.StructeqError, match=rf"(?s){words}.*prod\.py:3"):
        structeq.compare_files(*files(statement), memory=0.3)


@pytest.mark.parametrize("name", ["compare", "run", "graph", "draft"])
@pytest.mark.parametrize(("top", "words"), [("import os; os._exit(0)", "status 0"), (STUBBORN, "timeout ran out")])
def test_every_command_survives(write, name, top, words):
    paths = [write("ref.py", REFERENCE + top)] * (2 if name in ("compare", "run") else 1)
    outcome = command(name, *paths, "--timeout", 0.3)
    assert outcome.exit_code == (3 if (name, top) == ("compare", STUBBORN) else 2)
    assert words in outcome.output and " while " in outcome.output and "ref.py:" in outcome.output


@pytest.mark.parametrize("disaster", [os.abort, lambda: exec(STUBBORN)])
def test_a_disaster_in_blame_keeps_the_verdict(files, monkeypatch, tmp_path, disaster):
    monkeypatch.setattr("structeq.pipeline.refuting.with_lines", lambda *arguments: disaster())
    outputs = ("--svg", tmp_path / "diff.svg", "--repro", tmp_path / "repro.py")
    outcome = command("compare", *files(factor=3), "--json", "--timeout", 4, *outputs)
    report = json.loads(outcome.stdout)
    assert outcome.exit_code == 1 and report["counterexample"] and "cut short" in report["hints"][-1]
    assert (tmp_path / "diff.svg").exists() and (tmp_path / "repro.py").exists()


def test_threads_children_and_exit_hooks_are_not_waited_for(files, tmp_path):
    top = f"""
        import atexit, os, pathlib, subprocess, threading
        atexit.register(os._exit, 0)
        threading.Thread(target=threading.Event().wait).start()
        child = subprocess.Popen(["sleep", "99"], start_new_session=True)
        pathlib.Path({str(tmp_path / "child")!r}).write_text(str(child.pid))
    """
    assert command("compare", *files(factor=3, top=textwrap.dedent(top))).exit_code == 1
    assert_ends(int((tmp_path / "child").read_text()))


def assert_ends(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("the process is still running")


def test_prints_and_warnings_reach_the_callers_own_streams(files, capsys):
    with pytest.warns(UserWarning, match="careful"):
        structeq.compare_files(*files("print('größe')", top="import warnings; warnings.warn('careful')"))
    assert "größe" in capsys.readouterr().out


def verdict_of(paths):
    return structeq.compare_files(*paths, timeout=60).verdict


def test_callers_may_be_threads_or_daemons_and_may_have_used_openmp(files):
    paths = files(top="torch.set_num_threads(2); torch.ones(1 << 20).exp().sum()")
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).exp().sum()
        assert verdict_of(paths) == "equivalent"
    finally:
        torch.set_num_threads(1)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(verdict_of, [paths] * 2)) == ["equivalent"] * 2
    with multiprocessing.get_context("fork").Pool(1) as daemons:
        assert daemons.apply(verdict_of, [paths]) == "equivalent"


def test_what_is_costly_to_save_is_made_when_it_is_asked_for(files, monkeypatch, tmp_path):
    monkeypatch.setattr("structeq.report.summary._ALWAYS_DRAWN", 0)
    report = structeq.compare_files(*files(factor=3))
    assert "tanh" in report.save_svg(tmp_path / "diff.svg").read_text()
    files(factor=4)
    with pytest.raises(structeq.StructeqError, match="have changed"):
        report.save_repro(tmp_path / "repro.py")


@pytest.mark.slow
def test_a_new_interpreter_gets_the_registrations_and_does_not_run_the_script_again(write):
    write("kernels.py", "def double(x):\n    return torch.from_numpy(x.numpy() * 2)")
    reference = write("ref.py", REFERENCE.replace("True", "False"))
    production = write("prod.py", "import kernels\nforward = lambda x: kernels.double(x.tanh())")
    script = f"""
        import kernels, structeq, structeq.runtime.private
        print("the script runs")
        structeq.runtime.private.is_in_a_bad_fork = lambda: True
        structeq.reference_for(kernels.double)(lambda x: torch.mul(x, 2))
        print(structeq.compare_files({str(reference)!r}, {str(production)!r}).verdict)
    """
    done = subprocess.run([sys.executable, write("script.py", script)], capture_output=True, text=True)
    assert done.stdout == "the script runs\nequivalent\n", done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_worker_ends_with_its_caller(files, tmp_path, number):
    marker = tmp_path / "worker"
    paths = files(top=f"import os, pathlib\npathlib.Path({str(marker)!r}).write_text(str(os.getpid()))\n{STUBBORN}")

    def call():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(command("compare", *paths).exit_code)

    caller = multiprocessing.get_context("fork").Process(target=call)
    caller.start()
    while caller.is_alive() and not (marker.exists() and marker.read_text()):
        time.sleep(0.02)
    os.kill(caller.pid, number)
    caller.join()
    assert caller.exitcode == (3 if number == signal.SIGINT else -number)
    assert_ends(int(marker.read_text()))


@pytest.mark.parametrize(
    ("membership", "limits_by_file", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}, [4096]),
        ("4:cpu,memory:/docker/unseen\n3:pids:/", {"memory/memory.limit_in_bytes": "8192"}, [8192]),
        ("0::/", {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, monkeypatch, membership, limits_by_file, expected):
    for name, text in (limits_by_file | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "membership")
    assert list(limits._cgroup_limits()) == expected


def test_objects_have_a_timeout_too():
    with pytest.raises(structeq.StructeqError, match="timeout ran out while running production"):
        structeq.run(torch.tanh, lambda x: time.sleep(60), [torch.ones(1)], timeout=2)
