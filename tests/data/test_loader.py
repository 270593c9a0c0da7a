"""The order of batches, each rank's share of them, and where a resumed run picks up."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_lora.data._loader import PackedLoader
from lightning_lora.errors import UserError

# Example n is the id n, 1 to 3 times over, with no loss on the first.
EXAMPLES = [(np.full(1 + n % 3, n, np.int32), np.array([-100] + [n] * (n % 3), np.int32)) for n in range(11)]


def place(rank=0, world_size=1, epoch=0, batches_done=0):
    """What the loader reads of a Trainer."""
    loop = SimpleNamespace(batch_idx=batches_done - 1)
    place = {"global_rank": rank, "world_size": world_size, "current_epoch": epoch}
    return SimpleNamespace(**place, fit_loop=loop, training=True, lightning_module=None)


def loader(trainer=None, **arguments):
    return PackedLoader(EXAMPLES, trainer=trainer, **{"batch_size": 4, "training": True, "shuffle": True, **arguments})


def rows(batches):
    return [[int(row[0]) for row in batch["input_ids"].split(batch["lengths"])] for batch in batches]


def test_a_batch_is_its_rows_end_to_end():
    batch = next(iter(loader(batch_size=3, shuffle=False)))
    assert batch["input_ids"].tolist() == [0, 1, 1, 2, 2, 2]
    assert batch["labels"].tolist() == [-100, -100, 1, -100, 2, 2]
    assert batch["lengths"] == [1, 2, 3]
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64


def test_an_epoch_has_each_row_once_in_an_order_of_its_seed_and_number():
    first = rows(loader(place()))
    assert [len(batch) for batch in first] == [4, 4, 3] and len(loader()) == 3
    assert sorted(row for batch in first for row in batch) == list(range(11))
    assert first == rows(loader(place()))
    assert first != rows(loader(place(epoch=1)))
    assert first != rows(loader(place(), seed=1))


def test_without_a_trainer_each_pass_is_the_next_epoch():
    alone = loader()
    assert [rows(alone), rows(alone)] == [rows(loader(place(epoch=epoch))) for epoch in (0, 1)]


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 2), (3, 1), (4, 2), (12, 1)])
def test_ranks_share_the_batches_of_one_rank_and_repeat_no_row(world_size, batch_size):
    shares = [rows(loader(place(rank, world_size), batch_size=batch_size)) for rank in range(world_size)]
    together = [sorted(row for share in step for row in share) for step in zip(*shares, strict=True)]
    assert together == [sorted(batch) for batch in rows(loader(place(), batch_size=batch_size * world_size))]


def test_the_trainers_place_is_read_at_the_first_batch_and_only_for_training():
    trainer = place()
    batches = iter(loader(trainer))
    vars(trainer).update(vars(place(epoch=2, batches_done=1)))  # Lightning restores its counts after iter()
    assert rows(batches) == rows(loader(place(epoch=2)))[1:]
    assert rows(loader(trainer, training=False, shuffle=False)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_a_resume_needs_the_same_batches_but_not_the_same_ranks():
    saved = loader().state_dict()
    loader(place(world_size=2), batch_size=2).load_state_dict(saved)
    for name, value in (("batch_size", 2), ("shuffle", False)):
        with pytest.raises(UserError, match=name):
            loader(**{name: value}).load_state_dict(saved)


def test_workers_give_the_same_batches_and_no_random_number_is_drawn():
    state = torch.get_rng_state()
    assert rows(loader(num_workers=1)) == rows(loader())
    assert torch.equal(torch.get_rng_state(), state)


def test_examples_with_one_prompt_share_a_batch_and_a_rank_if_asked():
    prompts = np.array([7, 3, 9, 7, 5, 3, 1, 9, 5, 1], np.uint64)

    def batches(epoch):
        ranks = (place(rank, 2, epoch) for rank in range(2))
        loaders = (PackedLoader(EXAMPLES[:10], 2, trainer, True, shuffle=True, prompts=prompts) for trainer in ranks)
        return [batch for share in loaders for batch in rows(share) if batch]

    assert (
        sorted(map(sorted, batches(0))) == sorted(map(sorted, batches(1))) == [[0, 3], [1, 5], [2, 7], [4, 8], [6, 9]]
    )
    assert batches(0) != batches(1)


def test_grouping_by_prompt_cannot_begin_in_mid_epoch():
    before = {"batch_size times devices": 4, "shuffle": True}
    loader().load_state_dict(before)
    with pytest.raises(UserError, match="group_by_prompt was False and is now True"):
        loader(prompts=np.zeros(11)).load_state_dict(before)
