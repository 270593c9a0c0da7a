"""Ollama's Modelfile.

Its templates are in Go's language. Ours is made from the texts that the trained template puts around placeholders, and
is used only if those texts also add up to longer chats.
"""

import re
from dataclasses import dataclass

from lightning_lora._export.gguf.prompting import Prompting, chat
from lightning_lora.errors import UserError

MODELFILE = "Modelfile"
_SYSTEM, _USER, _ANSWER = "zqsystemqz", "zquserqz", "zqanswerqz"
_PLACEHOLDER = re.compile(f"{_USER}|{_ANSWER}")
_OTHERWISE_IN_OLLAMA = {
    "gemma4": "it prompts Gemma 4 with a template of its own, which turns thinking on",
    "gpt-oss": "it runs gpt-oss with code of its own, whose outputs differ",
}


def modelfile(prompting: Prompting, arch: str, gguf_name: str, context: int) -> str:
    """Raises UserError, with the reason alone, if Ollama would not answer as the model was trained to."""
    if arch in _OTHERWISE_IN_OLLAMA:
        raise UserError(_OTHERWISE_IN_OLLAMA[arch])
    if prompting.format.has_tools:
        raise UserError("its template would show no tools. Serve it with llama-server, which does")
    lines, system = [f"FROM ./{gguf_name}"], None if prompting.prompter.raw else prompting.system
    if prompting.prompter.raw:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif system and not _fits_in_quotes(system):
        lines.append(f'TEMPLATE """{_Turns.of(prompting).template(default_system=system)}"""')
    else:
        lines.append(f'TEMPLATE """{_Turns.of(prompting).template()}"""')
        lines += [f'SYSTEM """{system}"""'] if system else []
    stops = (prompting.prompter.decode([token]) for token in prompting.stops)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    lines += ["PARAMETER temperature 0", f"PARAMETER repeat_penalty {prompting.repeat_penalty:g}"]
    lines += [f"PARAMETER repeat_last_n {context}"] if prompting.repeat_penalty != 1 else []
    return "\n".join([*lines, f"PARAMETER num_ctx {context}", ""])


@dataclass(frozen=True)
class _Turns:
    """The texts between a chat's contents. Those `with_system` hold its placeholder."""

    start: str
    start_with_system: str
    to_answer: str  # from a question to an earlier answer
    to_question: str
    to_last_question_with_system: str | None  # where the system prompt goes with the last question, as in Mistral
    end: str  # from the last question to the model's turn

    @classmethod
    def of(cls, prompting: Prompting) -> "_Turns":
        bos = prompting.tokenizer.bos_token if prompting.adds_bos else ""  # Ollama adds it, and would keep a second

        def between(turns: int, system: str | None) -> list[str]:
            text = prompting.render(chat(*(_USER, _ANSWER, _USER, _ANSWER, _USER)[:turns], system=system))
            if len(parts := _PLACEHOLDER.split((text or "").removeprefix(bos))) != turns + 1:
                raise UserError("the chat template does not show each turn of a plain conversation once")
            return parts

        before_last = between(3, _SYSTEM)[2]
        start, to_answer, to_question, end = between(3, None)
        moved = before_last if _SYSTEM in before_last else None
        found = cls(start, between(1, _SYSTEM)[0], to_answer, to_question, moved, end)
        for turns in (1, 3, 5):
            if any(found._between(turns, system is not None) != between(turns, system) for system in (None, _SYSTEM)):
                raise UserError("the chat template's text depends on more than who is speaking")
        return found

    def _between(self, turns: int, has_system: bool) -> list[str]:
        """What `template` gives."""
        parts = [self.start, *[self.to_answer, self.to_question] * (turns // 2), self.end]
        if has_system and self.to_last_question_with_system and turns > 1:
            parts[-2] = self.to_last_question_with_system
        elif has_system:
            parts[0] = self.start_with_system
        return parts

    def template(self, default_system: str | None = None) -> str:
        shows_system, to_question = "$system", _text(self.to_question)
        if self.to_last_question_with_system is not None:
            shows_system = "and $system (eq (len (slice $.Messages $i)) 1)"
            to_question = _choice(shows_system, _text(self.to_last_question_with_system), to_question)
        start = _choice(shows_system, _text(self.start_with_system), _text(self.start))
        system = ".System" if default_system is None else f"or .System {_quoted(default_system)}"
        to_user = _choice('eq $last ""', start, to_question)
        return (
            f'{{{{ $system := {system} }}}}{{{{ $last := "" }}}}\n'
            "{{- range $i, $message := .Messages }}\n"
            f'{{{{- if eq .Role "user" }}}}{to_user}{{{{ .Content }}}}{{{{ $last = .Role }}}}\n'
            f'{{{{- else if eq .Role "assistant" }}}}{_text(self.to_answer)}{{{{ .Content }}}}{{{{ $last = .Role }}}}\n'
            "{{- end }}\n"
            "{{- end }}\n"
            f'{{{{- if eq $last "user" }}}}{_text(self.end)}{{{{ end }}}}'
        )


def _choice(condition: str, then: str, otherwise: str) -> str:
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _text(text: str) -> str:
    """For a template, in which it stays text."""
    parts = text.split(_SYSTEM)
    safe = (part if _fits_in_quotes(part) and "{" not in part else f"{{{{ {_quoted(part)} }}}}" for part in parts)
    return "{{ $system }}".join(safe)


def _fits_in_quotes(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops the characters that are not printable."""
    return '""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()


def _quoted(text: str) -> str:
    """A Go string."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text) + '"'
