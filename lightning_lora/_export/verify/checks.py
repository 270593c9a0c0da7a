"""The checks of `verify` that need no forward pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from lightning_lora._export.merge.shards import digest
from lightning_lora._export.peft_config import WEIGHTS_FILE, read_json
from lightning_lora._export.probe import Probe, sketch, tokenizer_digests
from lightning_lora._export.saved import GENERATION_FILE, Saved
from lightning_lora._export.verify.stock import keys_in_use
from lightning_lora._models.structure import embedding_rows
from lightning_lora._models.wrappers import paths_in
from lightning_lora.errors import UserError

NO_PROBE = "there is no probe to compare with"


class Check(NamedTuple):
    name: str
    passed: bool | None  # None where it could not be made
    detail: str


def from_problems(name: str, problems: list[str], otherwise: str) -> Check:
    more = f", and {len(problems) - 1:,} more" * (len(problems) > 1)
    return Check(name, not problems, problems[0] + more if problems else otherwise)


def adapter_keys(saved: Saved, model: Any) -> Check:
    """PEFT itself only warns of a missing key, and passes over one that it has no use for."""
    with safe_open(saved.folder / WEIGHTS_FILE, "pt") as file:
        stored = set(file.keys())
    needed, taken = keys_in_use(model)
    problems = [f"PEFT does not use {key}" for key in sorted(stored - taken)]
    problems += [f"{key} is missing" for key in sorted(needed - stored)]
    return from_problems("keys", problems, f"PEFT uses all {len(stored):,} tensors, and misses none")


def adapter_layers(probe: Probe | None, model: Any) -> Check:
    """One damaged layer among hundreds may hardly move the outputs."""
    if probe is None or not probe.layers:
        return Check("layers", None, NO_PROBE if probe is None else "PEFT's own layers leave no sketch")
    found = {
        path: sketch(layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"])
        for path, layer in model.get_base_model().named_modules()
        if "default" in getattr(layer, "lora_A", ())
    }
    paths = paths_in(model.get_base_model(), probe.layers)
    sketches = {paths[path]: trained for path, trained in probe.layers.items()}
    problems = [f"{path} was not trained" for path in found if path not in sketches]
    for path, trained in sketches.items():
        if path not in found:
            problems.append(f"{path} has lost its adapter")
        elif not torch.allclose(torch.tensor(found[path]), torch.tensor(trained), rtol=0, atol=1e-4 * trained[0]):
            problems.append(f"the update of {path} is not the trained one")
    return from_problems("layers", problems, f"all {len(found):,} updates are the trained ones, scale included")


def embeddings(saved: Saved, model: nn.Module) -> list[str]:
    """What shows that training had other embeddings than this base has. The probe's few tokens would not."""
    rows, trained = embedding_rows(model), saved.record.vocab_size
    if trained is not None:
        lost = f"training had embeddings of {trained:,} rows, and this model has {rows:,}"
        return [] if trained == rows else [lost]
    try:
        own, bases = saved.source.tokenizer(), saved.base.tokenizer()
    except UserError:  # the tokenizer has a check of its own, and a merged model needs no base
        return []
    if own is None or bases is None:
        return []
    added = own.get_vocab().items() - bases.get_vocab().items()
    return [f"the model has no embedding for the added token {token!r}" for token, at in sorted(added) if at >= rows]


def merged_files(saved: Saved) -> Check:
    shards = saved.record.merge.get("shards", {})
    found = {file.name: digest(file) for file in sorted(saved.folder.glob("*.safetensors"))}
    problems = [f"{name} is missing" for name in shards if name not in found]
    problems += [f"{name} is not as merge wrote it" for name in found if found[name] != shards.get(name)]
    return from_problems("files", problems, "the weights are as merge wrote them")


def tokenizer_and_template(saved: Saved, probe: Probe | None) -> Iterator[Check]:
    if probe is None or not probe.digests:
        why = NO_PROBE if probe is None else "training had none"
        yield from (Check(name, None, why) for name in ("tokenizer", "template"))
        return
    try:
        found, wrong = tokenizer_digests(saved.source.tokenizer(), saved.record.data), "the folder has no tokenizer"
    except UserError as error:
        found, wrong = {}, str(error)
    for name, part in (("tokenizer", "the vocabulary and its rules"), ("template", "the chat template and its output")):
        same = found.get(name) == probe.digests.get(name)
        yield Check(name, same, f"{part} are {'' if same else 'not '}those of training" if found else wrong)


def stop_token(saved: Saved) -> Check:
    learned, file = saved.record.data.get("stop_token_ids"), saved.folder / GENERATION_FILE
    if not learned:
        return Check("stop token", None, "the export does not say what ended its answers")
    try:
        stops = read_json(file).get("eos_token_id") if file.is_file() else None
    except UserError as error:
        return Check("stop token", False, str(error))
    lost = [token for token in learned if token not in (stops if isinstance(stops, list) else [stops])]
    problems = [f"answers end with token {token}, at which {GENERATION_FILE} does not stop" for token in lost]
    return from_problems("stop token", problems, f"generation stops at {', '.join(map(str, learned))}, as learned")
