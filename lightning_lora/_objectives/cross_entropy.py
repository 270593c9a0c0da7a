"""Next-token cross-entropy."""

from collections.abc import Sequence

from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._forward.runner import next_tokens
from lightning_lora._objectives.base import Student
from lightning_lora._objectives.chunked import chunked_loss
from lightning_lora._system.phases import phase


def next_token_loss(student: Student, rows: Sequence[Row]) -> dict[str, Tensor]:
    """Sums over a pass's supervised tokens: "loss", and "correct" where no gradient is taken."""
    states, targets = student.run(rows), next_tokens(rows, student.device)
    with phase(student.trainer, "loss"):
        return chunked_loss(states, student.runner.head, lambda at, *rest: cross_entropy_(targets[at], *rest))


def cross_entropy_(targets: Tensor, logits: Tensor, with_grad: bool) -> dict[str, Tensor]:
    """With `with_grad`, leaves the gradient in `logits`."""
    counts = {} if with_grad else {"correct": (logits.argmax(-1) == targets).sum()}
    picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets[:, None])
    total = logits.exp_().sum(-1, keepdim=True)
    if with_grad:
        logits.scatter_add_(1, targets[:, None], -total).div_(total)  # softmax minus one-hot
    return {"loss": (total.log() - picked).sum(), **counts}
