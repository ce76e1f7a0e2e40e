"""`structeq run`: executing both programs with their real kernels, and comparing the bits."""

from structeq.running.report import RunReport
from structeq.running.verify import RunOptions, run_pair

__all__ = ["RunOptions", "RunReport", "run_pair"]
