"""Whether llama-server turns a chat into the tokens of training, and stops where training did."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from gguf import Keys

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.messages import Message
from lightning_lora._chat.prompter import Prompter
from lightning_lora._chat.tokenizer import common_length
from lightning_lora._export.gguf.file import GGUFFile
from lightning_lora._export.gguf.prompting import STOP_KEYS, Prompting, chat
from lightning_lora._export.gguf.server import Server, ServerError
from lightning_lora._export.gguf.vocabulary import overrides, splitting_rules
from lightning_lora._export.verify import Check, from_problems

# Where pre-tokenizers differ: runs of digits, spaces and signs, contractions, case, and other scripts.
_AWKWARD = (
    "In 1999, 1234567 of 20000 cost $3.14159 or 100,000.50;  12  345 and\n\n7 x2 10th 1 22 333 4444 \u00b2\u00bd.",
    "a  b   c    d\t\te \n \n\n\n  f\r\ng\n\th .\n\n i        j",
    "I'm sure they'LL say IT'S fine; we've, you'd, isn't 'Quoted' 'tis O'Reilly's.",
    'def camelCaseName(x):\n    return {"a": [x**2, -x]}  # ==> ok?!...\n\n\nHTTPServer.__init__(self);\n//\n/x',
    'See https://example.com/a_b?c=d&e=%20#f, (the) [end] -of <it> *now* "here" @user ~/.config/$HOME.',
    "Caf\u00e9 cafe\u0301 Stra\u00dfe \u041f\u0440\u0438\u0432\u0435\u0442 \u4e16\u754c\u3002 \ud55c\uad6d\uc5b4 "
    "\u0645\u0631\u062d\u0628\u0627 \u201cx\u201d \u2014 a\u00a0b \U0001f600\U0001f469\u200d\U0001f4bb.",
)
_TURNS = ("Name a river.", "The Nile.", "And what is 12 + 30?")
_ADDED_TOKENS_TRIED = 16


def compare_tokens(server: Server, prompting: Prompting, file: GGUFFile) -> Check:
    """Each text is inside a prompt, so that the template's markers and any BOS are compared too."""
    tokenizer = prompting.tokenizer
    composes = tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")
    texts = [unicodedata.normalize("NFC", text) if composes else text for text in _AWKWARD]
    ordinary = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    texts += [f"a{token}b" for token in ordinary[-_ADDED_TOKENS_TRIED:] if token.isprintable() and token.isascii()]
    problems = []
    for text in texts:
        prompt = None if prompting.prompter.raw else prompting.render(chat(text, system=prompting.system))
        if prompt is None:
            expected, found = Prompter(tokenizer, raw=True).encode(Conversation(text)), server.tokenize(text)
        else:
            expected = tokenizer.encode(prompt, add_special_tokens=False)
            found = server.tokenize(without_added_bos(prompt, server, prompting))
        if found != expected:
            at = slice(start := common_length(found, expected), start + 3)
            ours, theirs = (tokenizer.convert_ids_to_tokens(ids[at]) for ids in (expected, found))
            problems.append(f"training has the tokens {ours} where llama.cpp has {theirs}")
    if problems:
        rules = splitting_rules(tokenizer, starts_with_marker=prompting.starts_with_marker)
        is_other = any(file.get(key) != value for key, value in rules.items())
        advice = f". Serve it with --override-kv {overrides(rules)}" * is_other
        return Check("tokenizer", False, f"in {len(problems)} of {len(texts)} texts, {problems[0]}{advice}")
    limit = ". Unlike training, llama.cpp does not compose accents (NFC)" * composes
    if file.get(Keys.Tokenizer.PRE) == "gpt-4o":
        limit += ". Unlike training, llama.cpp splits words at combining marks, as in Hindi and Thai"
    return Check("tokenizer", True, f"{len(texts)} awkward texts get the tokens of training{limit}")


def compare_template(server: Server, prompting: Prompting) -> Check:
    if prompting.prompter.raw:
        return Check("template", None, "training had none")
    chats = [chat(*_TURNS[:turns], system=system) for turns in (1, 3) for system in (None, "Answer briefly.")]
    problems = list(_differences(server, prompting, chats, is_helped=False))
    if problems and not any(_differences(server, prompting, chats, is_helped=True)):
        needs = ["system prompt"] * bool(prompting.system)
        needs += ["chat_template_kwargs"] * bool(prompting.format.chat_template_kwargs)
        if_sent = f", if each request brings the {' and the '.join(needs)} of training" if needs else ""
        dated = ", with today's date" * bool(prompting.prompter.renderer.template.date)
        return Check("template", True, f"chats are rendered as in training{dated}{if_sent}")
    return from_problems("template", problems, "chats are rendered as in training")


def compare_stops(server: Server, prompting: Prompting, file: GGUFFile) -> Check:
    """llama.cpp also stops at some tokens by their text, which other readers of the file may not."""
    if not (stops := prompting.trained_stops):
        return Check("stop token", None, "the export does not say what ended its answers")
    names, prompt = prompting.tokenizer.convert_ids_to_tokens(stops), server.tokenize(_TURNS[0])
    lost = [name for name, token in zip(names, stops, strict=True) if not server.stops_at(token, prompt)]
    problems = [f"answers end with {name}, at which llama.cpp does not stop" for name in lost]
    if not problems and not any(file.get(key) in prompting.stops for key in STOP_KEYS):
        problems.append(f"answers end with {names[0]}, and the file names none of the model's stop tokens")
    return from_problems("stop token", problems, f"generation stops at {', '.join(names)}, as in training")


def _differences(server: Server, prompting: Prompting, chats: list[list[Message]], *, is_helped: bool) -> Iterator[str]:
    """Another converter's file does not know the run's settings. With `is_helped`, the requests bring them."""
    today = Prompter(prompting.tokenizer, replace(prompting.format, template_date=date.today().isoformat()))
    for given in chats:
        has_system = given[0]["role"] == "system" or not prompting.system
        messages = given if has_system else [*chat(system=prompting.system), *given]
        if (trained := prompting.render(messages)) is None:
            continue
        try:
            arguments = prompting.format.chat_template_kwargs
            found = server.render(messages, arguments) if is_helped else server.render(given)
        except ServerError as error:
            yield str(error)
            continue
        allowed = [trained, today.renderer.render_prompt(messages)] if is_helped else [trained]
        expected = [without_added_bos(text, server, prompting) for text in allowed]
        if found not in expected:
            yield first_difference(expected[0], found)


def first_difference(trained: str, found: str) -> str:
    at = slice(max(0, (start := common_length(found, trained)) - 15), start + 30)
    return f"training has the text {trained[at]!r} where llama.cpp has {found[at]!r}"


def without_added_bos(prompt: str, server: Server, prompting: Prompting) -> str:
    """If the file asks for a BOS, llama.cpp takes the template's away."""
    bos = prompting.tokenizer.bos_token
    return prompt.removeprefix(bos) if bos and server.tokenize("") == [prompting.tokenizer.bos_token_id] else prompt
