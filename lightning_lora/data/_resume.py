"""What a checkpoint keeps of the data, to tell whether a resumed run would see the same batches.

Old checkpoints hold these keys, so none may change its name or meaning. A new key is ignored where they lack it.
"""

import json
from typing import Any

from lightning_lora.data._corpus import Corpus
from lightning_lora.data._tokens.cache import digest_of
from lightning_lora.errors import UserError, refuse_changes


def fingerprint(corpus: Corpus, more_settings: dict[str, Any]) -> dict[str, Any]:
    settings = {
        **{f"the content of {name}": part.digest[:16] for name, part in corpus.parts.items()},
        "val": "given" if "val" in corpus.parts else "held out",
        "the tokenizer": corpus.vocabulary[:16],
        "the chat template": digest_of(corpus.template.source)[:16],
        "max_length": corpus.settings.max_length,
        "train_on": corpus.settings.train_on,
        "columns": json.dumps(corpus.settings.columns, sort_keys=True),
        "on_bad_row": corpus.settings.on_bad_row,
        **more_settings,
    }
    tokens = digest_of([part.store.report["digest"] for part in corpus.parts.values()])[:16]
    return json.loads(json.dumps({"settings": settings, "tokens": tokens}))  # plain types, whatever the caller gave


def check_resume(saved: dict[str, Any], now: dict[str, Any], corpus: Corpus) -> None:
    files = {f"the content of {name}": part.sources.name for name, part in corpus.parts.items()}

    def with_files(settings: dict[str, Any]) -> dict[str, Any]:
        return {f"{key} ({files[key]})" if key in files else key: value for key, value in settings.items()}

    refuse_changes(with_files(saved["settings"]), with_files(now["settings"]))
    if saved["tokens"] != now["tokens"]:
        raise UserError(
            f"Cannot resume from this checkpoint: {', '.join(files.values())} now gives other tokens, because the "
            "tokenizer's rules, the encoding or a library changed. Change it back, or start a new run."
        )
