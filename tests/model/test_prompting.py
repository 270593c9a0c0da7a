"""A prompt has the very tokens that training puts before an answer."""

import pytest

from lightning_lora import InstructionDataModule
from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.prompter import Prompter
from lightning_lora.errors import UserError
from tests import tiny

ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TURNS = "{% for m in messages %}CHECK<|{{ m.role }}|>BODY<|end|>{% endfor %}" + ASK
TEMPLATES = {
    "parts": {"BODY": "{% for part in m.content %}{{ part.text }}{% endfor %}"},
    "no system turn": {"CHECK": "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"},
    "alternating": {"CHECK": "{% if not loop.first and loop.previtem.role == m.role %}{{ 1 / 0 }}{% endif %}"},
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "human", "content": [{"type": "text", "text": "One thing."}]},
    {"role": "user", "content": "What is 2 + 2?"},
]


def tokenizer_with(CHECK="", BODY="{{ m.content }}"):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TURNS.replace("CHECK", CHECK).replace("BODY", BODY)
    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("chat", [CHAT, CHAT[-1:]], ids=["chat", "question"])
def test_a_prompt_is_rewritten_for_the_template_as_in_training(name, chat):
    tokenizer = tokenizer_with(**TEMPLATES[name])
    rows = [{"messages": [*chat, {"role": "assistant", "content": "4"}]}]
    batch = next(iter(InstructionDataModule(rows, tokenizer=tokenizer, val_fraction=0).train_dataloader()))
    prompt = Prompter(tokenizer).encode(Conversation(chat))
    assert prompt == batch["input_ids"].tolist()[:-2] and "What is 2 + 2?" in tokenizer.decode(prompt)


def test_what_the_template_would_drop_is_refused():
    tool = {"name": "add", "parameters": {"type": "object", "properties": {}}}
    with pytest.raises(UserError, match=r"would drop the row's tools\."):
        Prompter(tokenizer_with()).encode(Conversation("Hi", tools=[tool]))


def test_a_role_of_the_templates_own_and_an_empty_earlier_answer_pass_through():
    tokenizer = tokenizer_with()
    for role, content in (("documents", "A fact."), ("assistant", "")):
        chat = [CHAT[1], {"role": role, "content": content}, CHAT[-1]]
        assert (
            Prompter(tokenizer).encode(Conversation(chat))
            == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
