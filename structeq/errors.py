"""The errors that structeq raises."""

from typing import Any


class StructeqError(Exception):
    """Base class. The message gives the cause, then the user's line and the fix where they are known."""

    def __init__(self, cause: str, *, where: str | None = None, fix: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.where, self.fix = cause, where, fix

    def __reduce__(self) -> tuple[Any, ...]:
        """It crosses from a worker process as words alone."""
        kept = {name: value for name, value in vars(self).items() if name in ("cause", "where", "fix", "__notes__")}
        return type(self).__new__, (type(self), self.cause), kept

    def __str__(self) -> str:
        lines = [self.cause]
        if self.where:
            lines.append(f"  --> {self.where}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)


class LoadError(StructeqError):
    """A file or an argument does not follow the convention."""


class Rejected(LoadError):
    """An untrusted production tries to excuse itself from the check."""


class AgentError(StructeqError):
    """The agent's command fails, or does not end."""


class ProgramError(StructeqError):
    """The user's code raised an exception."""


class CaptureError(StructeqError):
    """The program does something that a graph cannot represent."""


class Fault(CaptureError):
    """The program is wrong on any input: it would hang, race, or touch memory that is not its own."""

    def __init__(self, cause: str, site: Any, seen_at: Any = None) -> None:
        super().__init__(cause, where=site.frame.excerpt() if site.frame else None)
        self.site, self.seen_at = site, seen_at or site


class NotReplayable(CaptureError):
    """The program cannot be run here as it would run on its own device, so running it shows nothing."""


class LimitError(StructeqError):
    """The program does not end, or is longer than structeq accepts."""


class TorchError(StructeqError):
    """The installed torch lacks something that structeq needs."""


class OutputError(StructeqError):
    """An output file could not be written."""


class InternalError(StructeqError):
    """One of structeq's checks on itself failed. This is a bug in structeq, not in the programs."""


def is_lacking_on_the_cpu(error: BaseException) -> bool:
    """Whether torch raised this for want of a kernel for the CPU, where a GPU may have one."""
    text = str(error).removeprefix("mixed dtype (CPU)")  # CUDA's norms reject those too
    return isinstance(error, NotImplementedError) or "not implemented" in text or "CPU" in text
