"""The lines that say how a run can be served."""

from collections import defaultdict

from lightning_lora._display.console import say
from lightning_lora._training.serving import Ways

_NAMES = {
    "merged": "merged model",
    "peft": "PEFT adapter",
    "vllm-adapter": "vLLM adapter",
    "gguf": "GGUF",
    "ollama": "Ollama",
    "gguf-adapter": "GGUF adapter",
}


def print_serving(ways: Ways) -> None:
    by_reason: dict[str | None, list[str]] = defaultdict(list)
    for way, reason in ways.items():
        by_reason[reason].append(_NAMES[way])
    say(f"{'Serving':<10}{', '.join(by_reason.pop(None, ['none']))}")
    for reason, names in by_reason.items():
        listed = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        say(f"{'':<10}No {listed}: {reason}.")
