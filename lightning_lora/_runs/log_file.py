"""A file that a run rewrites as it goes, and that another program may hold open meanwhile."""

from lightning_lora._system.files import AnyPath, exists, write_text
from lightning_lora._system.logging import notice, tolerating_failed_write


class LogFile:
    """While `path` cannot be replaced, as on Windows when Excel has it open, its text goes to a second file."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._second = path.with_name(f"{path.stem}-latest{path.suffix}")

    def latest(self) -> AnyPath | None:
        """The file to read. None if nothing has been written."""
        return next((file for file in (self._second, self.path) if exists(file)), None)

    def write(self, text: str) -> None:
        """A failure never ends the run."""
        with tolerating_failed_write(self.path):
            was_held = exists(self._second)
            if was_held:  # it is read first, so it must not fall behind
                write_text(self._second, text)
            try:
                write_text(self.path, text)
            except PermissionError:
                if not was_held:
                    write_text(self._second, text)
                    notice(f"{self.path} cannot be replaced. Until it can, its content goes to {self._second.name}.")
            else:
                if was_held:
                    self._second.unlink()
