from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._forward.batch import Row
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._forward.packing import shared_prefixes
from lightning_lora._training.auto_settings import MemoryConfig
from tests import runs, tiny


def rows_of(*pairs):
    return [Row(ids.numpy(), labels.numpy()) for ids, labels in pairs]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=30), min_size=1, max_size=9),
    st.integers(1, 60),
    st.booleans(),
)
def test_each_row_runs_once_and_no_pass_of_several_is_over_the_budget(tokens, budget, share):
    splitter = Splitter(budget, max(1, budget // 2))
    passes = splitter.split([Row(np.array(ids), np.array(ids)) for ids in tokens], share=share)
    assert sorted(row.labels.tolist() for part in passes for row in part) == sorted(tokens)
    for part in passes:
        assert len(part) == 1 or sum(len(row.ids) for row in part) - sum(shared_prefixes(part, share=share)) <= budget


def test_a_pass_grows_past_what_is_enough_only_for_a_long_prefix():
    split = partial(Splitter(4096, 1024).split, share=True)
    assert [len(part) for part in split(rows_of(*tiny.rows([200] * 8, prefix=20)))] == [4, 4]
    assert [len(part) for part in split(rows_of(*tiny.rows([200] * 8, prefix=600)))] == [8]


def test_a_shared_prefix_counts_in_full_where_mixers_compute_it_for_each_row():
    passes = Splitter(4096, 1024, has_mixers=True).split(rows_of(*tiny.rows([200] * 8, prefix=600)), share=True)
    assert [len(part) for part in passes] == [5, 3]


def test_a_padded_pass_holds_rows_of_similar_length():
    passes = Splitter(4096, 2048, "padded").split(rows_of(*tiny.rows([30, 500, 40, 480, 20])))
    assert [[len(row.ids) for row in part] for part in passes] == [[500, 480], [40, 30, 20]]


def computed_tokens(rows, **options):
    module, counts = LoRAModule(tiny.model(), **options), []
    module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    module.training_step(tiny.padded(rows))
    return sum(counts)


def test_a_common_prefix_is_computed_once_unless_dropout_would_be_shared_too():
    rows = tiny.rows([10, 10, 10], prefix=40)  # a row's last token predicts nothing
    assert computed_tokens(rows) == 40 + 3 * 9
    assert computed_tokens(rows, share_prefixes=False) == computed_tokens(rows, dropout=0.1) == 3 * 49


def test_the_turns_of_one_conversation_share_their_beginning():
    (whole,) = tiny.rows([60])
    turns = [tuple(part[:end] for part in whole) for end in (60, 30, 45)]
    assert computed_tokens([*turns, *tiny.rows([10], seed=1)]) == 59 + 9


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(2, 30), st.none() | st.integers(0, 3)), min_size=1, max_size=9),
    st.integers(1, 60),
    st.sampled_from(["packed", "padded", "rows"]),
    st.booleans(),
)
def test_a_group_stays_in_one_pass_and_in_its_order(shapes, budget, layout, share):
    rows = [Row(np.zeros(length, int), np.full(length, n), group) for n, (length, group) in enumerate(shapes)]
    passes = Splitter(budget, budget, layout, alone_above=25).split(rows, share=share and layout == "packed")
    numbers = [bytes(int(row.labels[0]) for row in part) for part in passes]
    assert sorted(b"".join(numbers)) == list(range(len(rows)))
    for wanted in {group for _, group in shapes} - {None}:
        members = bytes(n for n, (_, group) in enumerate(shapes) if group == wanted)
        assert any(members in part for part in numbers)


def test_grouping_by_prompt_computes_each_prompt_once(base_folder):
    rows = [{"prompt": f"{topic}: " + "why? " * 10, "completion": str(n)} for n in range(4) for topic in "abcd"]

    def computed(**options):
        module, counts = LoRAModule(base_folder), []
        module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
        data = InstructionDataModule(rows, batch_size=4, val_fraction=0, shuffle=False, **options)
        runs.trainer().fit(module, data)
        return sum(counts)

    assert 3 * computed(group_by_prompt=True) < computed()


@pytest.mark.parametrize(
    ("name", "options", "passes"), [("llama", {}, 4), ("llama", {"quantize": "nf4"}, 2), ("qwen3_moe", {}, 1)]
)
def test_a_pass_on_a_cpu_is_no_larger_than_pays(name, options, passes):
    module, calls = LoRAModule(tiny.model(name), **options), []
    module.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    module.training_step(tiny.padded(tiny.rows([250] * 8)))
    assert len(calls) == passes


def test_a_run_that_chose_no_size_to_aim_for_keeps_its_passes():
    config = MemoryConfig("auto", "auto", True, "auto", "auto", "auto")
    saved = {"activation_checkpointing": False, "micro_batch_tokens": 4096}
    assert config.splitter(saved, torch.device("cpu")) == Splitter(4096, 2048)
