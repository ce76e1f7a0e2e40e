"""`structeq run`: executing both programs with their real kernels, and comparing the bits."""

from structeq.commands.run.measurements import RunReport
from structeq.commands.run.verify import RunOptions, run_pair

__all__ = ["RunOptions", "RunReport", "run_pair"]
