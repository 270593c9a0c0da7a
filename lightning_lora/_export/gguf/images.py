"""A GGUF file of ours holds only the text model."""

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._system.spelling import command
from lightning_lora.errors import UserError


def refuse_images(trained: PromptFormat | None) -> None:
    if trained is not None and trained.images is not None:
        raise UserError(
            "The run is trained on images, and a GGUF file would lack the vision tower. "
            f"Use `{command('merge')}`, and serve that folder with transformers or vLLM."
        )
