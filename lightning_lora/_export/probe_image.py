"""The probe's prompt for a model that was trained on images: a drawn picture, through the stock processor."""

from collections.abc import Mapping

from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter

_SIZE = (400, 300)
_CHAT = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What does this show?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "A black shape, with a glow of red, green and blue."}]},
]


def image_inputs(tokenizer: PreTrainedTokenizerBase | None, prompt: PromptFormat | None) -> Mapping[str, Tensor]:
    """Empty where training had no image."""
    if prompt is None or prompt.images is None:
        return {}
    prompter = Prompter(tokenizer, prompt)
    assert prompter.images is not None
    shape = Image.effect_mandelbrot(_SIZE, (-2, -1.2, 1, 1.2), 30)
    glows = [glow.resize(_SIZE) for glow in (Image.linear_gradient("L"), Image.radial_gradient("L"))]
    text = prompter.renderer.template.render(_CHAT, None)
    return dict(prompter.images.inputs(Image.merge("RGB", [shape, *glows]), text))
