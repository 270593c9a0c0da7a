"""Which tokens get trained rows: those that are asked for, and those of the data that the base has never learned."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn
from transformers import AddedToken, PreTrainedTokenizerBase

from lightning_lora._adapters.base import AdapterLayer
from lightning_lora._adapters.stored_weights import replace_weights, stored_weights
from lightning_lora._adapters.tokens import IDS, set_token_rows, takes_token_rows, token_rows
from lightning_lora._forward.batch import Row
from lightning_lora._models.base import Base
from lightning_lora._models.structure import FROZEN_WEIGHTS, embedding_rows, embedding_weight, saved_modules, weight_of
from lightning_lora._models.vocabulary import is_tied, reset_rows, resize_vocabulary, untrained_rows, vocabulary_layers
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._training.first_rows import start_as_end_of_text, start_by_spelling
from lightning_lora.data._corpus import TokenUse
from lightning_lora.data._module import InstructionDataModule, corpus_of
from lightning_lora.errors import UserError

Tokenizer = PreTrainedTokenizerBase
_COMMON_TARGETS = 256  # besides the added tokens, this many of the commonest targets are checked
_MIN_USES = 5
_SHOWN = 6


@dataclass(frozen=True)
class TokenConfig:
    new: Sequence[str]
    named: Sequence[str | int]
    is_auto: bool

    @classmethod
    def of(cls, new_tokens: object, train_tokens: object) -> "TokenConfig":
        is_auto = isinstance(train_tokens, str) and train_tokens == "auto"
        is_off = isinstance(train_tokens, str) and train_tokens.lower() == "none"  # as a flag spells it
        new = [str(token) for token in _listed(new_tokens, "new_tokens", (str,))]
        return cls(new, [] if is_auto or is_off else _listed(train_tokens, "train_tokens", (str, int)), is_auto)

    def extended(self, tokenizer: Tokenizer | None) -> Tokenizer | None:
        """A copy with the new tokens, where it lacks any."""
        if tokenizer is None and self.new:
            raise UserError("new_tokens needs a tokenizer, and the base has none. Give the module tokenizer=.")
        vocabulary = tokenizer.get_vocab() if tokenizer is not None and self.new else {}
        if tokenizer is not None and (missing := [token for token in self.new if token not in vocabulary]):
            if word := next(filter(str.isalnum, missing), None):
                notice(
                    f"The new token {word!r} will also be cut out of longer words. If you meant [{word}], which a flag "
                    f"""or a config reads as a list, write '["[{word}]"]'."""
                )
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.add_tokens([AddedToken(token, normalized=False) for token in missing])
        return tokenizer

    def ids(self, tokenizer: Tokenizer | None, rows: int) -> list[int]:
        """Of the tokens that are asked for. `rows` are those of the base."""
        asked = [*self.new, *self.named]
        vocabulary = tokenizer.get_vocab() if tokenizer is not None and asked else {}
        size, found = max(rows, max(vocabulary.values(), default=0) + 1), set()
        for token in asked:
            number = token if isinstance(token, int) else vocabulary.get(token, -1)
            if number < 0 and isinstance(token, str) and tokenizer is not None:  # as text, such as " the"
                pieces = tokenizer.encode(token, add_special_tokens=False)
                number = pieces[0] if len(pieces) == 1 else -1
            if not 0 <= number < size:
                raise UserError(f"train_tokens has {token!r}, which is no token of this model. Add it with new_tokens.")
            found.add(number)
        return sorted(found)


@dataclass
class TokenChooser:
    config: TokenConfig
    base: Base
    asked: list[int] = field(default_factory=list)  # this and the rest are known once the model is built
    base_rows: int = 0
    _to_announce: dict[int, str] = field(default_factory=dict)
    _rows_in_use: int = 0  # trained weights rely on the rows below this as they are, so none of them is started anew
    _just_started: set[int] = field(default_factory=set)  # the rows that we have set, and nothing has trained yet
    _unchecked: dict[int, str] = field(default_factory=dict)  # added tokens that a user's own loader may yet bring

    def can_grow_for(self, tokenizer: Tokenizer) -> bool:
        """Whether it is the base's tokenizer with more tokens, and not another model's."""
        if not (self.config.is_auto or self.config.new or self.config.named):
            return False
        if self.base.tokenizer is None:
            rows, added = embedding_rows(self.base.skeleton), tokenizer.get_added_vocab()
            return all(at < rows or token in added for token, at in tokenizer.get_vocab().items())
        return self.base.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()

    def check(self, tokenizer: Tokenizer | None, rows: int) -> None:
        """Before any weights load. `tokenizer` is needed only where tokens are asked for."""
        self.base_rows = embedding_rows(self.base.skeleton)
        self.asked = self.config.ids(tokenizer, rows)

    def start(self, model: nn.Module, tokenizer: Tokenizer | None, *, has_saved_adapter: bool) -> None:
        """As the model is built."""
        self._rows_in_use = embedding_rows(model) if has_saved_adapter else 0
        if self.config.is_auto or self.asked:
            self._add(model, self.base.added_rows, None)
        holds_vocabulary = stored_weights(model) or saved_modules(model).keys() & vocabulary_layers(model).keys()
        self._add(model, self.asked, tokenizer, keep_below=self._rows_in_use if holds_vocabulary else 0)

    def choose(self, model: nn.Module, tokenizer: Tokenizer | None, use: TokenUse | None, *, fitting: bool) -> None:
        """Once the data is known. `use` is None for a user's own loader."""
        self._unchecked = {}
        if tokenizer is None:
            return
        vocabulary = tokenizer.get_vocab() if self.config.new else {}
        if missing := [token for token in self.config.new if token not in vocabulary]:
            raise UserError(
                f"The data's own tokenizer lacks the new token {missing[0]!r}. Give it to the module instead."
            )
        if fitting:
            _check_spelled(self.config.new, tokenizer)
        if fitting and (own := self.base.tokenizer) is not None and own is not tokenizer:
            _check_related(tokenizer, own, trains_embeddings=embedding_weight(model).requires_grad)
        if self.config.is_auto:
            wanted = self._wanted(model, tokenizer, use, fitting=fitting)
            self._to_announce |= {at: str(tokenizer.convert_ids_to_tokens(at)) for at in wanted - _trained_ids(model)}
            self._add(model, wanted, tokenizer, keep_below=self._rows_in_use)
            if use is None and fitting:
                self._unchecked = {at: token for token, at in tokenizer.get_added_vocab().items()}
        if use is None:
            return
        if len(use.anywhere) > embedding_rows(model):
            raise UserError(
                f"The data holds token id {len(use.anywhere) - 1}, which has no row. Add it to train_tokens."
            )
        if fitting and (
            unused := [token for token in self.config.new if not use.anywhere[vocabulary[token] :][:1].any()]
        ):
            notice(f"The data never uses the new token{'s' * (len(unused) > 1)} {_shown(unused)}.")
        if stops := self._just_started.intersection(use.stops):
            start_as_end_of_text(model, stops, (self.base.tokenizer or tokenizer).eos_token_id)

    def begin_training(self, model: nn.Module) -> None:
        """By now, a checkpoint has had its say."""
        trained, added = _trained_ids(model), self.base.added_rows
        if added and trained.issuperset(added):  # without the adapter, they are then as a resized base has them
            reset_rows(model, added.start)
        if names := [name for at, name in sorted(self._to_announce.items()) if at in trained]:
            notice(
                f"The data uses tokens that the base has never learned: {_shown(names)}. Their rows in the embeddings "
                f"and the head are trained too. For plain LoRA, pass {setting('model.train_tokens', None)}."
            )
        self._to_announce, self._just_started, self._rows_in_use = {}, set(), embedding_rows(model)

    def watch(self, model: nn.Module, rows: Sequence[Row]) -> None:
        """A user's own loader shows its tokens only batch by batch, when it is too late to add parameters."""
        if not (self._unchecked and rows):
            return
        found = self._unchecked.keys() & set(np.concatenate([row.labels[1:] for row in rows]).tolist())
        targets = {at: self._unchecked.pop(at) for at in found}
        if targets and (names := [targets[at] for at in sorted(self._untrained(model, (), targets))]):
            notice(f"The base has never learned {_shown(names)}, and LoRA alone will not. Set train_tokens={names!r}.")

    def follow(self, model: nn.Module, state: Mapping[str, Tensor], *, strict: bool) -> None:
        """Give the model the rows, the vocabulary and the stored weights that `state` has, so that it loads."""
        layers = vocabulary_layers(model)
        ids = {path: state[f"{path}.{IDS}"].tolist() for path in layers if f"{path}.{IDS}" in state}
        if not (ids or strict):  # a part of the weights says nothing of the rest
            return
        if token_rows(model) and (lost := [at for at in self.asked if not any(at in own for own in ids.values())]):
            raise UserError(
                f"These weights have no row for token {lost[0]}. Leave it out of new_tokens and train_tokens."
            )
        weights = {path: _own_entries(state, path) for path in layers}
        sizes = [max(own) + 1 for own in ids.values()]
        sizes += [len(own["weight"]) for own in weights.values() if "weight" in own]
        resize_vocabulary(model, max([self.base_rows, *sizes]))
        for path, layer in layers.items():
            if FROZEN_WEIGHTS not in vars(layer) and not weight_of(layer).requires_grad:
                replace_weights(layer, weights[path])
        set_token_rows(model, ids)
        self._just_started = set()
        self._rows_in_use = embedding_rows(model)

    def _wanted(self, model: nn.Module, tokenizer: Tokenizer, use: TokenUse | None, *, fitting: bool) -> set[int]:
        rows = embedding_rows(model)
        if use is None:
            return {at for at in self._unknown_to_base(tokenizer) if at >= rows and at != tokenizer.pad_token_id}
        without_a_row = set((rows + np.flatnonzero(use.anywhere[rows:])).tolist())
        if not fitting or _obstacle(model):
            return without_a_row
        inputs, targets = (set(np.flatnonzero(counts).tolist()) for counts in (use.inputs, use.targets))
        commonest = np.argsort(-use.targets)[:_COMMON_TARGETS].tolist()
        checked = {*tokenizer.get_added_vocab().values(), *(at for at in commonest if use.targets[at] >= _MIN_USES)}
        unknown = set() if stored_weights(model) else self._unknown_to_base(tokenizer) & (inputs | targets)
        return without_a_row | unknown | self._untrained(model, checked & inputs, checked & targets)

    def _unknown_to_base(self, tokenizer: Tokenizer) -> set[int]:
        """The ids that a larger tokenizer adds to the base's."""
        own = self.base.tokenizer
        known = self.base_rows if own is None else len(own)
        return set(range(known, len(tokenizer))) if len(tokenizer) > known and self.can_grow_for(tokenizer) else set()

    def _untrained(self, model: nn.Module, inputs: Collection[int], targets: Collection[int]) -> set[int]:
        """A layer that is trained in another way needs no rows."""
        layers, trained = list(vocabulary_layers(model).values()), _trained_ids(model)
        if len(layers) < 2 or _obstacle(model):
            return set()
        found = set()
        for layer, ids in zip(layers, (inputs, targets), strict=True):
            if not (weight := weight_of(layer)).requires_grad:
                found.update(
                    untrained_rows(weight, [at for at in sorted(ids) if at < len(weight) and at not in trained])
                )
        return found

    def _add(self, model: nn.Module, ids: Iterable[int], tokenizer: Tokenizer | None, keep_below: int = 0) -> None:
        """With a tokenizer, the rows from `keep_below` on that mean nothing yet get a better start."""
        if not (ids := sorted(set(ids) - _trained_ids(model))):
            return
        if obstacle := _obstacle(model):
            raise UserError(f"Token {ids[0]} needs a row of its own, but {obstacle}")
        rows, size = embedding_rows(model), max(embedding_rows(model), ids[-1] + 1)
        if size > rows and tokenizer is not None:
            size = max(size, len(tokenizer))  # as AutoPeftModel will resize the base
        resize_vocabulary(model, size)
        ids = sorted({*ids, *range(rows, size)})  # a resized base has none of these
        layers = vocabulary_layers(model)
        frozen = [path for path, layer in layers.items() if FROZEN_WEIGHTS not in vars(layer)]
        holders = {*(frozen[:1] if is_tied(model) else frozen), *token_rows(model)}
        present = {path: own.ids for path, own in token_rows(model).items()}
        set_token_rows(model, present | {path: sorted({*ids, *present.get(path, ())}) for path in holders})
        if tokenizer is not None:
            fresh = [at for at in ids if at >= keep_below]
            self._just_started |= start_by_spelling(model, fresh, tokenizer, self.base.tokenizer, self.base_rows)


def tokens_in(data: object) -> tuple[Tokenizer | None, TokenUse] | None:
    """None unless the data is ours."""
    if not isinstance(data, InstructionDataModule):
        return None
    corpus = corpus_of(data)
    return None if corpus.on_bytes else corpus.renderer.encoder.tokenizer, corpus.token_use


def _check_spelled(new: Sequence[str], tokenizer: Tokenizer) -> None:
    """A byte-level tokenizer reads some letters of an added token as single bytes."""
    for token in new:
        if (spelled := str(tokenizer.convert_tokens_to_string([token]))).strip() != token.strip():
            raise UserError(
                f"This tokenizer would write the new token {token!r} as {spelled!r}. Leave it out of new_tokens, and "
                "it is learned from its pieces, or spell it without accents."
            )


def _check_related(tokenizer: Tokenizer, own: Tokenizer, *, trains_embeddings: bool) -> None:
    """One with added or renamed tokens is still the base's."""
    known = own.get_vocab().items()
    share = len(known & tokenizer.get_vocab().items()) / len(known)
    if share < 0.9 and not trains_embeddings:
        raise UserError(
            f"Only {share:.0%} of the base's tokens have the same id in this tokenizer, so the model would read "
            "nonsense. Leave tokenizer out to use the base's own, or put the embeddings in modules_to_save."
        )


def _trained_ids(model: nn.Module) -> set[int]:
    return {at for rows in token_rows(model).values() for at in rows.ids}


def _own_entries(state: Mapping[str, Tensor], path: str) -> dict[str, Tensor]:
    """The layer's weight and bias, where the state has them."""
    keys = {f"{path}.{inner}{name}": name for inner in ("", "base_layer.") for name in ("weight", "bias")}
    return {name: state[key] for key, name in keys.items() if key in state}


def _obstacle(model: nn.Module) -> str | None:
    """Why PEFT could not load rows into these layers, and the way out."""
    layers = vocabulary_layers(model)
    whole = [FROZEN_WEIGHTS in vars(layer) for layer in layers.values()]
    both = f"give modules_to_save both {' and '.join(path.rpartition('.')[2] for path in layers)}."
    for (path, layer), is_whole in zip(layers.items(), whole, strict=True):
        if isinstance(layer, AdapterLayer):
            return f"{path} has LoRA. Take it out of targets, or {both}"
        if not is_whole and sum(other.endswith(path) for other, _ in model.named_modules()) > 1:
            return f"PEFT would confuse {path} with other modules whose names end alike."
        if not is_whole and not (takes_token_rows(layer) and len(weight_of(layer)) == embedding_rows(model)):
            return f"{path} is no plain table of tokens, so PEFT cannot load rows into it. Instead, {both}"
    says_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    if whole == [False, False] and says_tied and not is_tied(model):
        return (
            "the base's config.json has tie_word_embeddings true, while its weights hold a head of their own, so PEFT "
            "would load the rows wrongly. Set it to false there."
        )
    if whole == [False, True] and is_tied(model):
        return f"the head is trained whole, and is tied to the embeddings. Leave it out, or {both}"
    return None


def _listed(given: object, argument: str, kinds: tuple[type, ...]) -> list[str | int]:
    if given is None:
        return []
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    is_ambiguous = isinstance(given, str) and "," in given.strip(",")
    if is_ambiguous or any(type(item) not in kinds for item in items):
        raise UserError(f"""{argument} must be one token or a list, as in '["<a>", "<b>"]', not {given!r}.""")
    if "" in items:
        raise UserError(f"{argument} has an empty token.")
    return list(dict.fromkeys(item for item in items if isinstance(item, str | int)))


def _shown(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + (f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else "")
