"""What a model's config and modules say about how its tokens meet, for training and for decoding.

It needs no weights. It can rule a fast form out, but only a trial shows that one is right.
"""

import inspect
import math

from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from lightning_lora._models.structure import text_decoder
from lightning_lora._system.types import Json

_LENGTH_SETTINGS = ("index_topk", "use_dynamic_ntk", "use_logn_attn")
_EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")
_KEY_VALUE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")  # not every release has all three


class ModelTraits:
    """Of the text decoder. Each is read when it is asked for, since a caller may change the model or its config."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._config = model.config.get_text_config()

    @property
    def has_softcap(self) -> bool:
        return getattr(self._config, "attn_logit_softcapping", None) is not None

    @property
    def stock_attention(self) -> str:
        """The implementation in transformers that is exact for the model. SDPA would drop a soft cap."""
        return "eager" if self.has_softcap else self._model.get_correct_attn_implementation(None)

    @property
    def is_eager_only(self) -> bool:
        """Whether it has no SDPA form, for another reason than a soft cap."""
        return self.stock_attention == "eager" and not self.has_softcap

    @property
    def has_attention_layers(self) -> bool:
        return any(type(module).__name__.endswith("Attention") for module in text_decoder(self._model).modules())

    @property
    def has_sinks(self) -> bool:
        return any(isinstance(getattr(module, "sinks", None), Tensor) for module in text_decoder(self._model).modules())

    @property
    def has_chunked_attention(self) -> bool:
        return bool(getattr(self._config, "attention_chunk_size", None))

    @property
    def has_mixers(self) -> bool:
        return bool(find_mixers(text_decoder(self._model)))

    @property
    def caches_only_keys_and_values(self) -> bool:
        return all(type(layer).__name__ in _KEY_VALUE_LAYERS for layer in DynamicCache(config=self._config).layers)

    @property
    def length_setting(self) -> str | None:
        """One that ties a token's result to the length of the whole sequence, which no short trial would show."""
        return next((name for name in _LENGTH_SETTINGS if getattr(self._config, name, None)), None)

    @property
    def temperature_limit(self) -> float:
        """The length from which Llama 4 scales a query by its index in the sequence."""
        return self._config.floor_scale if getattr(self._config, "attn_temperature_tuning", False) else math.inf

    @property
    def longrope_limit(self) -> float:
        """The length past which LongRoPE changes the frequencies of every token in the batch."""
        limits = [
            rope.get("original_max_position_embeddings") or self._config.max_position_embeddings
            for rope in self._ropes("longrope")
        ]
        return min(limits, default=math.inf)

    @property
    def dynamic_rope_limit(self) -> float:
        """The same for dynamic RoPE."""
        return self._config.max_position_embeddings if self._ropes("dynamic") else math.inf

    @property
    def extra_outputs_off(self) -> dict[str, bool]:
        """Arguments that undo the config's. The router's loss fails on a cached step, and the rest cost memory."""
        return {name: False for name in _EXTRA_OUTPUTS if getattr(self._config, name, False)}

    def takes(self, *arguments: str) -> bool:
        """Whether its `forward` names them all."""
        return set(arguments) <= inspect.signature(type(self._model).forward).parameters.keys()

    def _ropes(self, rope_type: str) -> list[Json]:
        """A config has one set of parameters, or one for each type of layer."""
        parameters = getattr(self._config, "rope_parameters", None) or {}
        ropes = [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]
        return [rope for rope in ropes if rope.get("rope_type") == rope_type]


def find_mixers(parent: nn.Module) -> list[nn.Module]:
    """The parts that seem to mix tokens outside attention: convolution, state-space and linear-attention layers."""
    mixers = []
    for child in parent.children():
        has_convolution = any(isinstance(part, nn.Conv1d) for part in child.children())
        if has_convolution or type(child).__name__.endswith("LightningAttention"):
            mixers.append(child)
        else:
            mixers += find_mixers(child)
    return mixers
