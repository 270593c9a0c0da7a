"""From the rows of one source to what a preference objective learns from each."""

import re
from collections.abc import Iterator

from lightning_lora._chat.photos import PhotoReader
from lightning_lora._chat.values import BadRowError
from lightning_lora._stored.adapter_record import PreferenceKind
from lightning_lora._system.spelling import setting
from lightning_lora.data._formats import verdicts
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.convert import RowConverter
from lightning_lora.data._formats.detect import Columns, UnknownColumnsError
from lightning_lora.data._formats.preferences import detect_preference, last_answer, pair_setting
from lightning_lora.data._formats.refusals import refuse_media
from lightning_lora.data._formats.row import Preference, RowView, normalize_name, quote_names
from lightning_lora.data._readers.rows import RawRow

_LABELS = ("kto_tag", "desirable", "is_desirable", "label")
_WINNER = re.compile(r"(better|preferred|chosen)(_\w+)?_(id|index|idx)|winner\w*|(overall_)?preference|choice|labels")
_NEXT = {"0": "1", "1": "2", "a": "b"}  # how the names of two answers end


class PreferenceConverter(RowConverter):
    _detectors = (detect_preference,)

    def __init__(
        self, columns: Columns | None, system: str | None, kind: PreferenceKind, photos: PhotoReader | None = None
    ) -> None:
        """Where the `kind` is labels, a pair counts as a desirable answer and an undesirable one."""
        super().__init__(columns, system, photos)
        self._kind = kind

    def convert_wanted(self, value: object, events: set[str]) -> Preference | None:
        try:
            row = self._view(value, events)
        except BadRowError as error:
            _refuse_winner_column(value)
            if self._kind == "labels" or not isinstance(error, UnknownColumnsError):
                raise
            raise BadRowError(error.cause, f"Say which to use, with {pair_setting()}") from None
        label = None if "chosen" in row.format.columns else self._label_column(row)
        flags = {name: value for name, value in row.unread.items() if name != label}
        if verdicts.flag_against(flags):
            return None
        if label is not None:
            return self._labelled_answer(row, label)
        preference = row.format.convert(row)
        assert isinstance(preference, Preference)
        if not self._named:
            refuse_media(self._not_left_out(row))
        self.format_counts["text" if isinstance(preference.chosen, str) else row.format.name] += 1
        return preference

    def studied(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        return rows  # here a label is always a verdict

    def _label_column(self, row: RowView) -> str:
        spelled = {normalize_name(name): name for name in row.unread}
        found = [*row.format.columns.get("label", ()), *(spelled[name] for name in _LABELS if name in spelled)]
        if found and self._kind == "labels":
            self.unused_columns.pop(found[0], None)
            return found[0]
        if found:
            raise BadRowError(
                f'the row has one answer and "{found[0]}", not a chosen and a rejected answer. '
                f"For answers with a label, pass {setting('model.objective', 'kto')}"
            )
        _refuse_winner_column(row.values)
        filled = quote_names([name for name, value in row.values.items() if value is not None])
        wanted = "chosen and rejected answers" if self._kind == "pairs" else "label, and no chosen and rejected answers"
        naming = pair_setting() if self._kind == "pairs" else columns_setting(label="COLUMN")
        raise BadRowError(
            f"the row has {filled}, but no {wanted}. To learn it as it is, pass {setting('model.objective', 'sft')}. "
            f"To name other columns, pass {naming}"
        )

    def _labelled_answer(self, row: RowView, label: str) -> Preference:
        is_desirable, content = verdicts.named_verdict(row.values, label), self._content(row)
        if not isinstance(content, list) or len(content) != 1:
            raise BadRowError("a row with a label must have one prompt and its answer")
        chat = last_answer(content[0])
        return Preference(chat, None) if is_desirable else Preference(None, chat)


def _refuse_winner_column(row: object) -> None:
    """Naming two fixed columns as chosen and rejected would mislabel such rows."""
    names = {normalize_name(name): name for name in row} if isinstance(row, dict) else {}
    winner = next(filter(_WINNER.fullmatch, names), None)
    if winner and any(name[:-1] + _NEXT[name[-1]] in names for name in names if name[-1:] in _NEXT):
        raise BadRowError(
            f'"{names[winner]}" seems to say which of two answers is better, and that differs from row to row. '
            'Rewrite the rows with the better answer in "chosen" and the other in "rejected"'
        )
