"""How a model was prompted in training, apart from its tokenizer and chat template."""

from dataclasses import dataclass, field
from datetime import date

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._system.types import Json


@dataclass(frozen=True)
class SourceFormat:
    """How the rows of one entry of the training data became prompts."""

    columns: Json | None = None
    system: str | None = None


@dataclass(frozen=True)
class PromptFormat:
    is_text: bool = False  # the model learned plain text, with no chat template
    system: str | None = None  # for a prompt that has none
    folds_system: bool = False  # system prompts went into the user's turn, as the template has no place for them
    chat_template_kwargs: Json = field(default_factory=dict)
    has_tools: bool = False  # some chats had tools or calls
    template_date: str | None = None  # the day that the template saw, if it shows one
    stop_token_ids: list[int] = field(default_factory=list)
    sources: list[SourceFormat] = field(default_factory=list)  # empty if none has columns or a system prompt of its own
    images: ImageFormat | None = None  # None if no row had one
    asks_with_images_alone: bool = False  # no prompt had a question beside its images

    def __post_init__(self) -> None:
        _ = self.day  # raises for a text that is no date

    @property
    def day(self) -> date:
        return date.fromisoformat(self.template_date) if self.template_date else date.today()

    @property
    def needs_system(self) -> bool:
        """Whether every source had a system prompt, and no one of them stands for all."""
        return not self.system and bool(self.sources) and all(source.system for source in self.sources)
