"""The command line. It imports torch only once a command runs."""

import click

from structeq.cli.comparing import compare, watch
from structeq.cli.tools import draft, graph, run, translate


@click.group(
    commands=[compare, watch, graph, run, draft, translate], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="structeq")
def main() -> None:
    """Prove a hand-written PyTorch training step equivalent to its autograd reference."""
