"""How tokenized data was prompted, as generation and serving must do it again."""

import json
from collections import Counter

from lightning_lora._chat.prompt_format import PromptFormat, SourceFormat
from lightning_lora._chat.template import Template
from lightning_lora.data._tokenized import TokenizedData
from lightning_lora.data._tokens.cache import OTHER_SYSTEMS

_SHARED = 0.9  # of the chats


def prompt_format(part: TokenizedData, template: Template, system: str | None) -> PromptFormat:
    """`system` is the data module's own."""
    report = part.store.report
    given = {entry.system for entry in part.entries}
    fallback = given.pop() if len(given) == 1 else system
    sources = [
        SourceFormat(json.loads(json.dumps(entry.columns, default=dict)), _shared(counts, entry.system))
        for entry, counts in zip(part.entries, part.system_counts(), strict=True)
    ]
    shared = _shared(sum(part.system_counts(), Counter()), fallback)
    is_plain = all(source == SourceFormat(None, shared) for source in sources)
    return PromptFormat(
        is_text=list(report.formats) == ["text"],
        system=shared,
        folds_system=bool(part.count("folded")),
        chat_template_kwargs=json.loads(json.dumps(template.arguments | (report.template_arguments or {}))),
        has_tools=report.has_tools,
        template_date=template.date,
        stop_token_ids=sorted(report.stop_token_ids),
        sources=[] if is_plain else sources,
        asks_with_images_alone=bool(report.images) and not report.has_questions,
    )


def _shared(counts: Counter[str], given: str | None) -> str | None:
    """The system prompt of nearly all chats, where none lacks one. Otherwise the one that was `given` for those."""
    if not counts:
        return None
    [(commonest, count)] = counts.most_common(1)
    if not counts[""] and commonest != OTHER_SYSTEMS and count >= _SHARED * counts.total():
        return commonest
    return given or None
