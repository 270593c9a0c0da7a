"""What a forward pass without gradients holds beside the weights."""

from transformers import PreTrainedConfig

from lightning_lora._models.structure import layer_settings


def inference_bytes(
    config: PreTrainedConfig, rows: int, length: int, width: int, *, eager: bool, hidden_states: bool, attentions: bool
) -> int:
    """`config` is the text model's, and `width` the bytes of a value. One layer's work is held at a time."""
    tokens, hidden, layers = rows * length, config.hidden_size, config.num_hidden_layers
    heads = max(layer_settings(config, "num_attention_heads"), default=0)
    widths = (layer_settings(config, key) for key in ("intermediate_size", "n_inner", "ffn_dim"))
    inner = max(next(filter(None, widths), [4 * hidden]))
    queries = max(hidden, heads * max(layer_settings(config, "head_dim"), default=0))
    pairs = rows * length**2

    stream = tokens * 4 * hidden * width  # the embeddings, the layer's input, the residual and its norm
    feed_forward = tokens * inner * width * (5 if getattr(config, "activation_function", "") == "gelu_new" else 3)
    attention = tokens * 6 * queries * width + pairs * width  # with a padding mask
    if eager or attentions:
        attention += pairs * heads * (2 * width if width == 4 else width + 8)  # the softmax is taken in fp32
        feed_forward += pairs * heads * width
    rescaled = any(getattr(config, key, None) for key in ("final_logit_softcapping", "logit_scale", "logits_scaling"))
    logits = tokens * (config.vocab_size * (2 if rescaled else 1) + hidden) * width
    kept = hidden_states * max(0, layers - 2) * tokens * hidden * width  # those not in the last layer's stream
    kept += attentions * layers * pairs * heads * width
    return kept + max(stream + max(attention, feed_forward), 0 if hidden_states or attentions else logits)
