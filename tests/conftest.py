import textwrap

import pytest
import torch

from structeq.programs.references import scoped_registrations

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_registrations():
    """One made outside a compared file would last for the process."""
    with scoped_registrations(lambda file: file.endswith(".py") and "site-packages" not in file):
        yield


@pytest.fixture(autouse=True)
def settable_backend_flags():
    """Importing torch's operator samples freezes them for the process."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


@pytest.fixture(autouse=True)
def no_search_for_fixes(request, monkeypatch):
    """It adds seconds to each difference, so it is on only where it is tested."""
    if not request.node.get_closest_marker("fixes"):
        monkeypatch.setattr("structeq.pipeline.compare.look_for_a_fix", lambda *arguments: None)


@pytest.fixture
def write(tmp_path):
    """Writes a source file, after `import torch` on its first line, and returns its path."""

    def write_file(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("import torch\n" + textwrap.dedent(source).lstrip("\n"))
        return path

    return write_file
