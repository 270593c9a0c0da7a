"""Parse errors as one short message."""

import argparse
import difflib
import re
from typing import NoReturn

from lightning_lora.errors import UserError


class ShortErrors(argparse.ArgumentParser):
    """Goes before the real parser class among a parser's bases. Their usage text runs to a hundred lines."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message.strip()}{self._suggestion(message)}\nSee `{self.prog} --help`.")

    def _suggestion(self, message: str) -> str:
        unknown = re.search(r"[Uu]nrecognized arguments: (--[\w.-]+)|(?:[Kk]ey|[Oo]ption) '([\w.]+)' is not", message)
        if unknown is None:
            return ""
        typed, flags = unknown[1] or f"--{unknown[2]}", sorted(set(re.findall(r"--[\w.]+", self.format_usage())))
        same_end = [flag for flag in flags if flag.endswith("." + re.split(r"[.]|^--", typed)[-1].replace("-", "_"))]
        close = same_end or difflib.get_close_matches(typed, flags, n=1)
        return f"\nDid you mean {' or '.join(close)}?" if close else ""
