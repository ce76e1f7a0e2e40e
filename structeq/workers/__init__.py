"""Running a job in a process of its own, so that nothing that the user's code does can take the caller down."""

from structeq.workers.supervisor import Allowance, Stopped, run_in_worker
from structeq.workers.worker import Worker

__all__ = ["Allowance", "Stopped", "Worker", "run_in_worker"]
