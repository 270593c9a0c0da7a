"""A conversation with an adapter or a model."""

from collections.abc import Callable
from dataclasses import fields

from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.generate import Sampling
from lightning_lora._generation.inference_model import InferenceModel
from lightning_lora._system.types import Json


class Chat:
    def __init__(self, options: Json) -> None:
        """`options` are the arguments of `generate`."""
        self.history: list[dict[str, str]] = []
        self._system = options["system"]
        self._sampling = Sampling(**{field.name: options[field.name] for field in fields(Sampling)})
        saved = SavedModel(options["model"], options["base"], options["revision"], options["trust_remote_code"])
        loading = ("compare", "raw", "quantize", "dtype", "device", "allow_pickle")
        self._model = InferenceModel(saved, **{name: options[name] for name in loading})

    def answer(self, message: str, on_text: Callable[[str], object] | None) -> Json:
        turns = [*self.history, {"role": "user", "content": message}]
        prompter = self._model.prompter
        ids = prompter.encode(message if prompter.raw else turns, system=self._system)
        (row,) = self._model.answer([ids], self._sampling, on_text)
        self.history = [*turns, {"role": "assistant", "content": row["answer"]}]
        return row
