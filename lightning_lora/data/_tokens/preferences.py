"""From a preference row to the tokens of its answers."""

from lightning_lora._chat.image_turns import photos_of
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import ChatRenderer, TrainOn
from lightning_lora._chat.tokenizer import common_length
from lightning_lora._chat.values import BadRowError
from lightning_lora.data._formats.row import Preference, Tokens
from lightning_lora.data._tokens.examples import Example, chat_examples, token_example, with_whole_photos

Answers = tuple[Example | None, Example | None]  # the chosen one and the rejected one, each after its prompt


def tokenize_answers(
    renderer: ChatRenderer, preference: Preference, max_length: int, train_on: TrainOn, events: set[str]
) -> Answers:
    chosen, rejected = preference
    if isinstance(chosen, str) and isinstance(rejected, str):
        first, second = (_document(renderer, text) for text in (chosen, rejected))
        prompt = max(1, min(common_length(first, second), len(first) - 1, len(second) - 1))
        both = (Tokens(ids, [index >= prompt for index in range(len(ids))]) for ids in (first, second))
        one, other = (token_example(tokens, max_length, train_on) for tokens in both)
        return one, other

    def tokenize(chat: Chat | str | None) -> Example | None:
        if not isinstance(chat, Chat):
            return None
        renderings = renderer.render_examples(renderer.without_final_stops(chat), train_on, max_length, events)
        if len(renderings) > 1:
            raise BadRowError(
                "an answer goes over several turns, and the chat template shows old turns differently, so it cannot be "
                "scored as one text"
            )
        example = next(chat_examples(renderer.encoder, renderings, max_length, train_on))
        return with_whole_photos(example, photos_of(chat.messages), renderer.images)

    return tokenize(chosen), tokenize(rejected)


def why_useless(preference: Preference, answers: Answers) -> str | None:
    """The event for which the row is dropped, if any."""
    chosen, rejected = answers
    if preference.chosen == preference.rejected:
        return "identical"
    if any(answer is not None and not answer.spans for answer in answers):
        return "dropped"
    if chosen is not None and rejected is not None and chosen.ids == rejected.ids:
        return "identical_when_cut" if chosen.cut or rejected.cut else "identical"
    return None


def _document(renderer: ChatRenderer, text: str) -> list[int]:
    encoder = renderer.encoder
    ids = encoder.ids(text)
    opening = [] if encoder.bos is None or ids[:1] == [encoder.bos] else [encoder.bos]
    ending = [] if encoder.eos is None or text.rstrip().endswith(renderer.stops) else [encoder.eos]
    return opening + ids + ending
