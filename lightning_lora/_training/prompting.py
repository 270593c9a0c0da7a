"""How a module's data was prompted. Generation follows it, and exports and checkpoints keep it."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._export.probe import tokenizer_digests
from lightning_lora._export.tokenizer_files import tokenizer_files, write_files
from lightning_lora._hub.source import ModelSource
from lightning_lora._hub.tokenizer_rules import have_same_rules
from lightning_lora._stored.run_record import DataRecords
from lightning_lora._system.logging import notice, quietly
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError


@dataclass(frozen=True)
class Prompting:
    tokenizer: PreTrainedTokenizerBase | None  # with the chat template of training
    records: DataRecords

    def prompter(self, *, on_bytes: bool, raw: bool | None, images: Callable[[], ImageFormat] | None) -> Prompter:
        if self.tokenizer is None and not (on_bytes or self.records.prompt):
            raise UserError("generate needs a tokenizer, and the base has none. Give the module tokenizer=.")
        return Prompter(self.tokenizer, self.records.prompt, raw=raw, images=images)

    def checkpoint_entry(self, base: ModelSource) -> Json:
        """The tokenizer's files take megabytes, so they are left out where the base has the same."""
        files: dict[str, bytes] = {}
        if isinstance(self.tokenizer, PreTrainedTokenizerBase) and not self._has_tokenizer_of(base):
            try:
                files = tokenizer_files(self.tokenizer)
            except UserError as error:  # the checkpoint must be saved all the same
                notice(f"The checkpoint is saved without its tokenizer. {error}")
        return {"records": asdict(self.records), "tokenizer_files": files}

    def _has_tokenizer_of(self, base: ModelSource) -> bool:
        try:
            with quietly():
                own = base.tokenizer() if base.name else None
        except (UserError, OSError):
            return False
        digests = (tokenizer_digests(one, self.records.prompt) for one in (own, self.tokenizer))
        return next(digests) == next(digests) and have_same_rules(own, self.tokenizer)


def stored_tokenizer(entry: Json) -> PreTrainedTokenizerBase | None:
    """The one in a `Prompting.checkpoint_entry`, if it has one."""
    if not entry["tokenizer_files"]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        write_files(entry["tokenizer_files"], Path(folder))
        return ModelSource(folder).tokenizer()
