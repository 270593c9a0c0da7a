"""What an export holds of the user's own, for someone who is about to share it."""

import os

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._stored.adapter_record import AdapterRecord
from lightning_lora.data._formats.detect import named_columns
from lightning_lora.data._formats.row import quote_names


def own_contents(record: AdapterRecord, base: str | None = None) -> list[str]:
    """In words. `base` is the one that its adapter_config.json names, if it has that file."""
    prompt, found = record.prompt or PromptFormat(), []
    if prompt.system or any(source.system for source in prompt.sources):
        found.append("the system prompt")
    if prompt.chat_template_kwargs:
        found.append(f"the template arguments {quote_names(list(prompt.chat_template_kwargs))}")
    if columns := sorted({name for source in prompt.sources for name in named_columns(source.columns)}):
        found.append(f"how prompts and answers are built from the columns {quote_names(columns)}")
    if form := record.data and record.data.answers:
        found.append("the list of labels" if form.labels else "the answers' JSON schema, with its keys and choices")
    if base and os.path.isabs(base):
        found.append("the path of the base's folder, which PEFT reads")
    return found


def contents_text(contents: list[str]) -> str:
    usual = "It includes the weights, the tokenizer, and the settings and scores of training."
    own = f" It also includes {' and '.join(contents)}." if contents else ""
    return f"{usual}{own} It has no rows and no paths of your data."
