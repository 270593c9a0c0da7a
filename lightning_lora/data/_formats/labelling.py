"""A `text` column beside a column of labels: a labelling task, and no plain text."""

from collections import defaultdict
from collections.abc import Set
from itertools import islice

from lightning_lora._chat.messages import Chat, assistant_turn, user_turn
from lightning_lora._chat.values import is_empty
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.row import RowFormat, RowView, normalize_name

_FORMAT = "text/label"
SPELLED_OUT = {"label_text", "label_name"}  # these stand beside a `label` that is a number
_LABELS = {"label", "category", "class", "intent", "sentiment", "emotion", "topic", *SPELLED_OUT}
_ABOUT_A_DOCUMENT = {
    *("id", "source", "url", "title", "author", "date", "year", "timestamp", "lang", "language", "license", "split"),
    *("file", "filename", "file_name", "path", "page", "meta", "metadata", "dump", "subset", "dataset", "domain"),
}
_LONGEST_LABEL = 60  # characters
_MAX_LABELS = 1000
_MAX_COLUMNS = 30
_DOCUMENT_LENGTH = 4000  # characters in an average row, from which a label may only describe the text


def detect_labelling(names: Set[str]) -> RowFormat | None:
    labels = names & _LABELS
    if labels & SPELLED_OUT:
        labels -= {"label"}
    if "text" not in names or len(labels) != 1:
        return None
    return RowFormat(_FORMAT, {"prompt": ["text"], "response": list(labels)}, _convert)


def number_as_label(number: object) -> str:
    """As a table's cell would show it: 3 for 3.0, and true for True."""
    return str(number).lower().removesuffix(".0")


def _convert(row: RowView) -> list[Chat]:
    label = row.values.get(row.column("response"))
    is_number = isinstance(label, int | float) and not is_empty(label)
    answer = number_as_label(label) if is_number else row.text("response", required=True)
    return [row.chat([user_turn(row.text("prompt", required=True)), assistant_turn(answer)])]


class LabelWatch:
    """Follows a source's rows, to tell whether a column beside their text may have been read wrongly."""

    def __init__(self) -> None:
        self._rows = self._characters = 0
        self._text = "text"
        self._learned: str | None = None
        self._values: dict[str, set[str]] = defaultdict(set)
        self._filled: dict[str, int] = defaultdict(int)
        self._not_labels: set[str] = set()

    def see(self, row: RowView) -> None:
        if row.format.name == _FORMAT:
            self._text, self._learned = row.column("prompt"), row.column("response")
            self._count(self._learned, row.values.get(self._learned))
        elif row.format.name == "text":
            self._text = row.column("text")
            for name, value in islice(row.unread.items(), _MAX_COLUMNS):
                self._count(name, value)
        else:
            return
        self._rows += 1
        self._characters += len(str(row.values.get(self._text)))

    def doubt(self) -> str | None:
        """Once all rows are seen: what is unclear, with the flags for each reading."""
        if (column := self._doubtful_column()) is None:
            return None
        return (
            f'"{column}" may hold the labels of "{self._text}", or only describe it. To learn to give the label, pass '
            f"{columns_setting(prompt=self._text, response=column)}. To learn the text itself, pass "
            f"{columns_setting(text=self._text)}"
        )

    def _count(self, name: str, value: object) -> None:
        if is_empty(value) or name in self._not_labels or len(self._values) > _MAX_COLUMNS:
            return
        values = value if isinstance(value, list) else [value]
        self._filled[name] += 1
        self._values[name].update(str(item) for item in values)
        is_short = all(isinstance(item, str | int | float) and len(str(item)) <= _LONGEST_LABEL for item in values)
        if not is_short or len(self._values[name]) > _MAX_LABELS:
            self._not_labels.add(name)

    def _doubtful_column(self) -> str | None:
        if self._learned is not None:
            is_constant = self._rows > 1 and len(self._values[self._learned]) == 1
            return self._learned if is_constant or self._characters > _DOCUMENT_LENGTH * self._rows else None
        for name, values in self._values.items():
            comes_back = name not in self._not_labels and 1 < len(values) <= 2 / 3 * self._filled[name]
            is_named = normalize_name(name).removesuffix("s") in _LABELS
            if is_named or (comes_back and normalize_name(name) not in _ABOUT_A_DOCUMENT):
                return name
        return None
