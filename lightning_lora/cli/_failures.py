"""What the command line prints for a failure, and its exit status."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_lora._display.console import say
from lightning_lora.errors import DivergedError, UserError, is_out_of_memory

_WITH_A_MODEL = """Out of memory. Try a smaller --batch_size, a smaller --max_new_tokens, or --quantize nf4."""
_WITH_A_RUN = """Out of memory. Try these, from the least costly to the most:
  --model.micro_batch_tokens 512
  --data.batch_size 1
  --model.quantize nf4
  --data.max_length 1024"""
_MEMORY_ADVICE = {
    "fit": "Out of memory. Try --model.activation_checkpointing true, or see `lightning-lora plan`.",
    "evaluate": f"{_WITH_A_MODEL} The answers so far are kept.",
    "generate": _WITH_A_MODEL,
    "merge": "Out of memory. Try a smaller --shard_mb.",
    "validate": _WITH_A_RUN,
    "test": _WITH_A_RUN,
}


def fail(message: str, status: int) -> NoReturn:
    say(message, stderr=True)
    sys.exit(status)


@contextmanager
def reporting_failures(command: str = "") -> Iterator[None]:
    """Exit with 2 for a user's mistake, and with 1 for a run that failed. A bug keeps its traceback."""
    try:
        yield
    except UserError as error:
        fail(f"Error: {error}", 2)
    except UnicodeEncodeError as error:
        if error.encoding.startswith("utf"):
            raise
        fail(f"Error: the output's encoding, {error.encoding}, lacks a character of the text. Set PYTHONUTF8=1.", 2)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (DivergedError, OSError) as error:
        fail(f"Error: {error}", 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns it into status 1
            sys.exit(130)
        raise
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, RecursionError) and any(
            module.startswith(("yaml.", "jsonargparse.")) for module in modules[-50:]
        ):
            fail("Error: a config or a flag's value is nested too deeply to be read.", 2)
        # Lightning checks some of the Trainer's settings only once it has the data.
        is_bad_setting = type(error) is ValueError and modules[-1].startswith("lightning.")
        if is_bad_setting or type(error).__name__ == "MisconfigurationException":
            fail(f"Error: {error}", 2)
        if any(module.startswith("fsspec.") for module in modules):  # each store has its own error types
            fail(f"Error: {error}", 1)
        if is_out_of_memory(error):
            advice = getattr(error, "__notes__", None) or [_MEMORY_ADVICE.get(command, "Out of memory.")]
            fail("\n".join(advice), 1)
        raise
