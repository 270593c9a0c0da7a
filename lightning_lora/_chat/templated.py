"""Refusing text that has been through a chat template already, which would be applied to it a second time."""

import re
from collections.abc import Collection

from lightning_lora._chat.messages import Chat
from lightning_lora._chat.values import BadRowError

_ANY_OPENING = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(<\|im_start\|>|\[INST\]|<\|start_header_id\|>|<start_of_turn>|<\|turn>|<\|(?:user|system|start)\|>|<\uff5cUser\uff5c>)"
)


def refuse_templated(chat: Chat, markers: Collection[str]) -> None:
    """`markers` are the special tokens with which this template parts its turns."""
    for turn in chat.messages:
        opening = _ANY_OPENING.match(turn["content"])
        if marker := opening[1] if opening else next((one for one in markers if one in turn["content"]), None):
            raise BadRowError(
                f"a turn's text has {marker}, a chat template's marker, and the model's template would be put around "
                "it too. Take the markers out. To learn the text as it is, give it as one column named text"
            )
