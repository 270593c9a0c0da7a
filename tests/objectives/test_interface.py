"""An objective with another unit than the token needs no change anywhere else."""

import pytest
import torch
import torch.nn.functional as F

from lightning_lora import LoRAModule
from lightning_lora._objectives.base import Objective
from lightning_lora._objectives.table import OBJECTIVES
from tests import judge, runs, tiny


class Pairwise(Objective):
    """-log sigmoid of the first answer's log-probability minus the second's, as a mean over pairs."""

    def __call__(self, forward, rows):
        log_probs = forward.scores(rows).log_probs.split([len(row.supervised) for row in rows])
        chosen, rejected = torch.stack([row.sum() for row in log_probs]).view(-1, 2).T
        return {"loss": -F.logsigmoid(0.1 * (chosen - rejected)).sum(), "margin": (chosen - rejected).sum()}

    def count(self, rows):
        return len(rows) // 2


@pytest.fixture(autouse=True)
def _in_the_table():
    OBJECTIVES.add("pairwise", Pairwise)
    yield
    OBJECTIVES.remove("pairwise")


def plain_margins(model, rows):
    def log_prob(ids, labels):
        return -F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="sum")

    chosen, rejected = torch.stack([log_prob(*row) for row in rows]).view(-1, 2).T
    return chosen - rejected


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom", "phi3_longrope"])
def test_a_loss_on_pairs_equals_plain_torch_over_passes_and_accumulated_batches(name):
    pairs = [tiny.rows(lengths, seed, prefix=5) for seed, lengths in enumerate([(9, 30), (14, 4), (8, 8), (25, 6)])]
    batches = [[*pairs[0], *pairs[1], *pairs[2]], pairs[3]]
    loader = runs.loader(*(tiny.padded(rows) | {"row_groups": torch.arange(len(rows)) // 2} for rows in batches))
    module, watch = LoRAModule(tiny.model(name), objective="pairwise", micro_batch_tokens=30), runs.Watch()
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(name), module.model)
    margins = plain_margins(twin, [row for pair in pairs for row in pair])
    loss = -F.logsigmoid(0.1 * margins).mean()
    loss.backward()

    trainer = runs.trainer(watch, accumulate_grad_batches=2)
    expected = pytest.approx([loss.item(), margins.mean().item()], rel=1e-4)
    (found,) = trainer.validate(module, loader, verbose=False)
    assert [found["val/loss"], found["val/margin"]] == expected
    trainer.fit(module, loader)
    assert watch.series("train/loss") + watch.series("train/margin") == expected
    judge.assert_same(watch.gradients[0], judge.gradients(twin))
