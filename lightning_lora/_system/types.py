"""Names for the few values that have no static type."""

from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]  # a JSON object, as it is read from a file or returned to the caller
Checkpoint: TypeAlias = dict[str, Any]  # a Lightning checkpoint, or the state of one of its parts
AutogradContext: TypeAlias = Any  # torch's FunctionCtx declares neither `saved_tensors` nor attributes of our own
