"""What the attention functions of training and of decoding have in common, as transformers calls them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._models.trial import Unsupported
from lightning_lora._system.transformers_internals import attention_implementations

OWN_MASK = "it builds its attention mask itself"  # why a model is unsupported
# What models pass to an attention function that does not bear on its result here.
_IGNORED = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal", "position_embeddings"}
_IGNORED |= {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}


@contextmanager
def attention_set(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    """On the text decoder. A vision or audio tower keeps its own."""
    config = model.config
    parts = ["", *(key for key in config.sub_configs if getattr(config, key, None) is config.get_text_config())]
    before = {key: name for key, name in attention_implementations(config).items() if key in parts}
    try:
        model.set_attn_implementation(dict.fromkeys(before, implementation))
        yield
    finally:
        model.set_attn_implementation(before)


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    """For those that an attention function was given and does not use. None and False ask for nothing."""
    given = [name for name, value in arguments.items() if value is not None and value is not False]
    unknown = [name for name in given if name not in _IGNORED]
    if unknown:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")


def hidden_keys(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """(queries, keys), from their positions in a row: whether the key is later than the query, or before its window."""
    later = keys > queries[:, None]
    if window is None:
        return later
    return later | (keys <= queries[:, None] - window)
