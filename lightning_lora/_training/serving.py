"""The ways in which a run can be served, found before it trains by the rules that `export` applies afterwards."""

from collections.abc import Callable

from lightning_lora._adapters.experts import ExpertLoRA, RouterLoRA
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.tokens import token_rows
from lightning_lora._export.gguf.adapter import unservable_parts
from lightning_lora._export.gguf.families import family_of
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.images import refuse_images
from lightning_lora._export.gguf.model import check_length
from lightning_lora._export.gguf.modelfile import modelfile
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.rope import rope_of
from lightning_lora._export.gguf.vocabulary import vocabulary_metadata
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.nf4.quantize import is_plain_subclass
from lightning_lora._models.quantized.config import dequantized_method, stored_method
from lightning_lora._system.spelling import setting
from lightning_lora._training.engine import Engine
from lightning_lora.data._corpus import Corpus
from lightning_lora.errors import UserError

Ways = dict[str, str | None]  # why the run cannot be served so, or None if it can


def ways_of_serving(engine: Engine, corpus: Corpus | None) -> Ways:
    """Until the model is loaded, the token rows that `train_tokens="auto"` will add are unknown."""
    run = _Run(engine, corpus)
    no_llama_cpp = _refusal(run.check_model)
    no_gguf = no_llama_cpp or _refusal(run.check_tokenizer)
    return {
        "merged": None,
        "peft": run.why_not_peft(),
        "vllm-adapter": _needs_merge(run.parts_beyond_lora()),
        "gguf": no_gguf,
        "ollama": no_gguf or _refusal(run.check_modelfile),
        "gguf-adapter": no_llama_cpp or _needs_merge(run.parts_beyond_llama_cpp()),
    }


def _refusal(check: Callable[[], None]) -> str | None:
    try:
        check()
    except UnsupportedError as error:
        return f"{error.reason}. For GGUF, try export with {setting('converter')} and a clone of llama.cpp"
    except UserError as error:
        return str(error).rstrip(".")
    except Exception as error:  # a model's own code may have any config or tokenizer, and must train all the same
        return f"export would fail on its config or tokenizer ({type(error).__name__}: {error})"
    return None


def _needs_merge(parts: list[str]) -> str | None:
    return f"a run with {' and '.join(parts)} must be merged" if parts else None


class _Run:
    def __init__(self, engine: Engine, corpus: Corpus | None) -> None:
        builder = engine.builder
        self._builder = builder
        self._corpus = corpus
        self._config = builder.base.config
        self._skeleton = builder.base.skeleton
        self._tokenizer = builder.tokenizer if corpus is None else corpus.tokenizer_view()
        self._has_token_rows = bool(token_rows(engine.model) if engine.is_loaded else builder.token_parameters)
        self._has_nf4_experts = not builder.float_experts and bool(expert_layers(self._skeleton))
        rounds_to_nf4 = self._has_nf4_experts or (builder.quantize and not builder.base.is_nf4)
        self._nf4 = ["NF4"] if rounds_to_nf4 else []

    def why_not_peft(self) -> str | None:
        """In these cases, the code in the adapter's card merges it."""
        if self._has_nf4_experts:
            return "PEFT cannot hold experts in NF4"
        if method := dequantized_method(self._config):
            return f"transformers may not read {method} as training does, so merge the adapter"
        if self._nf4 and any(map(is_plain_subclass, self._skeleton.modules())):
            return "transformers cannot hold this model's layers in NF4"
        return None

    def check_model(self) -> None:
        refuse_images(None if self._corpus is None else self._corpus.prompt_format)
        family, text = family_of(self._config), self._config.get_text_config()
        rope_of(family, text)
        if self._tokenizer is None:
            raise UserError("llama.cpp needs a tokenizer")
        if self._corpus is not None:
            check_length(family, text, self._corpus.describe()["longest"])

    def check_tokenizer(self) -> None:
        assert self._tokenizer is not None
        vocabulary_metadata(self._tokenizer, 0, "", hidden=(), starts_with_marker=False)

    def check_modelfile(self) -> None:
        assert self._tokenizer is not None
        prompting = Prompting(self._tokenizer, None if self._corpus is None else self._corpus.prompt_format)
        modelfile(prompting, family_of(self._config).name, "", 0)

    def parts_beyond_lora(self) -> list[str]:
        kinds = {type(adapter) for adapter in self._builder.adapters.values()} - {LoRA}
        parts = ["LoRA on experts" if issubclass(kind, (ExpertLoRA, RouterLoRA)) else kind.__name__ for kind in kinds]
        # vLLM has its own arithmetic for such a base, and may quantize the activations too.
        stored = ["a quantized base"] if stored_method(self._config) and not self._nf4 else []
        parts = self._nf4 + stored + sorted(set(parts)) + ["trained token rows"] * self._has_token_rows
        return parts + [f"all of {path}" for path in list(self._builder.whole)[:1]]

    def parts_beyond_llama_cpp(self) -> list[str]:
        builder = self._builder
        family = family_of(self._config)
        return self._nf4 + unservable_parts(
            family, self._skeleton, builder.adapters, list(builder.whole), has_token_rows=self._has_token_rows
        )
