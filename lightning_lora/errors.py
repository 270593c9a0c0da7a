"""The errors that a caller can cause, as opposed to faults of the library."""


class UserError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints it and exits with status 2."""


class MissingFileError(UserError, FileNotFoundError):
    """A file or folder that the caller named does not exist."""
