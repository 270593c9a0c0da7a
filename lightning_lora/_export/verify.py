"""The checks of `verify`. They load an export with stock transformers and PEFT, and none of our layers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.messages import Message
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._export.bundle import Bundle
from lightning_lora._export.install import vocabulary_size
from lightning_lora._export.peft_config import KEY_PREFIX, WEIGHTS_FILE
from lightning_lora._export.peft_weights import layer_of
from lightning_lora._export.probe import Probe, same_sketch, sketch, tokenizer_digests
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._export.stored_base import NF4Weight
from lightning_lora._export.whole_modules import module_digests
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import bare_skeleton
from lightning_lora._models.quantized.config import stored_as_nf4
from lightning_lora._models.quantized.files import quantized_files
from lightning_lora._models.quantized.load import load_quantized
from lightning_lora._models.structure import (
    embedding_rows,
    is_wrapped,
    output_head,
    paths_in,
    published_class_name,
    unwrapped,
)
from lightning_lora._models.vocabulary import untrained_rows
from lightning_lora._system.files import read_json, sha256
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

MIN_EFFECT = 1e-5
NO_PROBE = "there is no probe to compare with"


class Check(NamedTuple):
    name: str
    passed: bool | None  # None where it could not be made
    detail: str


def load_model(source: ModelSource, dtype: torch.dtype, text_only: bool = False) -> tuple[PreTrainedModel, list[str]]:
    """The model on the CPU, and what is wrong with its keys. `text_only` leaves out a multimodal wrapper."""
    config = source.config()
    bare = text_only and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = getattr(transformers, "AutoModelForCausalLM" if bare else published_class_name(config))
    files = quantized_files(source, config, bare_skeleton(source, config, auto_class))
    load = source.model if files is None else partial(load_quantized, files, config)
    with quietly():
        model, missing = load(auto_class, dtype=dtype, device_map={"": "cpu"})
    if stored_as_nf4(config):  # it keeps the dtype that it was quantized from
        for parameter in model.parameters():
            if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):  # codes may pose as floats
                parameter.data = parameter.data.to(dtype)
    return model, [f"{key} is missing" for key in missing]


def has_wrapper_paths(folder: Path) -> bool:
    """Whether an adapter's keys are those of a text model inside a multimodal wrapper."""
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            return any(is_wrapped(key) for key in file.offset_keys())
    except SafetensorError:  # PEFT will say what is wrong with it
        return False


def hold_in_nf4(model: nn.Module, paths: Sequence[str], dtype: torch.dtype, *, double_quant: bool) -> None:
    """The layers stay torch's own, and their weights are dequantized for each use.

    bitsandbytes' layer is no reference on a CPU: it is wrong for some widths, and on some chips computes in bf16.
    """
    wanted = set(paths_in(model, paths).values())
    for path, layer in list(model.named_modules()):
        if hasattr(layer, "quant_state"):  # the base is stored in NF4
            nf4, bias = NF4Weight(layer.weight.data, layer.weight.quant_state), layer.bias
            layer = nn.Linear(layer.in_features, layer.out_features, device="meta")
            layer.bias = bias
            model.set_submodule(path, layer)
        elif path in wanted:
            weight = layer.weight.data
            nf4 = NF4Weight.quantize(weight.T if isinstance(layer, Conv1D) else weight, double_quant=double_quant)
        else:
            continue
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        register_parametrization(layer, "weight", _Dequantize(nf4, dtype, isinstance(layer, Conv1D)), unsafe=True)


def round_experts(model: nn.Module, paths: Sequence[str]) -> None:
    """Through NF4 and back. PEFT cannot adapt a parameter that is held in another form."""
    for path in paths_in(model, paths).values():
        if (weight := dict(model.named_parameters()).get(path)) is not None:
            weight.data = NF4Weight.quantize(weight.data, double_quant=True).dequantize().to(weight.dtype)


def resize_for(saved: SavedModel, model: PreTrainedModel) -> None:
    """As the adapter's card tells its users to."""
    try:
        size = vocabulary_size(Bundle.load(saved.folder), model)
    except UserError:  # PEFT knows more kinds of adapter, and says what is wrong with a damaged one
        return
    if size > embedding_rows(model):
        with quietly(), torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size)


class _Dequantize(nn.Module):
    def __init__(self, nf4: NF4Weight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self._nf4, self._dtype, self._transposed = nf4, dtype, transposed

    def forward(self, _: Tensor) -> Tensor:
        weight = self._nf4.dequantize().to(self._dtype)
        return weight.T if self._transposed else weight


def from_problems(name: str, problems: list[str], otherwise: str) -> Check:
    more = f" (the first of {len(problems):,} problems)" if len(problems) > 1 else ""
    return Check(name, not problems, problems[0] + more if problems else otherwise)


def adapter_keys(saved: SavedModel, model: peft.PeftModel) -> Check:
    """PEFT itself only warns of a missing key, and ignores one that it has no use for."""
    with safe_open(saved.folder / WEIGHTS_FILE, "pt") as file, quietly():
        stored = set(file.keys())
        required = set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
        accepted = set(peft.get_peft_model_state_dict(model, save_embedding_layers=True))
    problems = [f"PEFT does not use {key}" for key in sorted(stored - accepted)]
    problems += [f"{key} is missing" for key in sorted(required - stored)]
    return from_problems("keys", problems, f"PEFT uses all {len(stored):,} tensors, and misses none")


def adapter_layers(probe: Probe | None, model: peft.PeftModel) -> Check:
    """One damaged layer among hundreds may hardly move the outputs."""
    if probe is None or not probe.layers:
        return Check("layers", None, NO_PROBE if probe is None else "the probe of a PeftModel has no layers")
    try:
        found = dict(_peft_sketches(model))
    except UserError as error:  # a scale that no training can have had
        return Check("layers", False, str(error))
    own = {unwrapped(path): path for path in found}
    paths = {path: path if path in found else own.get(unwrapped(path), path) for path in probe.layers}
    sketches = {paths[path]: trained for path, trained in probe.layers.items()}
    problems = [f"{path} was not trained" for path in found if path not in sketches]
    for path, trained in sketches.items():
        if path not in found:
            problems.append(f"{path} has lost its adapter")
        elif not same_sketch(found[path], trained):
            problems.append(f"the update of {path} is not the trained one")
    return from_problems("layers", problems, f"all {len(found):,} updates are the trained ones, scale included")


def whole_modules(saved: SavedModel, probe: Probe) -> Check:
    """The probe's few tokens reach only a few rows of an embedding."""
    try:
        found = module_digests(Bundle.load(saved.folder).other_parts)
    except UserError as error:
        return Check("modules", False, str(error))
    problems = [
        f"{path} is not the trained one" for path in found | probe.modules if found.get(path) != probe.modules.get(path)
    ]
    return from_problems("modules", problems, f"all {len(found):,} modules and sets of token rows are the trained ones")


def _peft_sketches(model: peft.PeftModel) -> Iterator[tuple[str, list[float]]]:
    """Of each layer as PEFT loaded it, with the scale that PEFT worked out."""
    config = model.peft_config["default"].to_dict()
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    for key_path, layer in model.get_base_model().named_modules():
        path, kind = layer_of(key_path, config)
        keys = {name: f"{KEY_PREFIX}{key_path}.{name}" for name in kind.tensor_names}
        if all(key in state for key in keys.values()):
            rank = layer.r["default"]
            adapter = kind.from_peft({"r": rank, "lora_alpha": rank * layer.scaling["default"]})
            yield path, sketch(adapter, {name: state[key] for name, key in keys.items()})


def embedding_problems(saved: SavedModel, model: nn.Module) -> list[str]:
    """Signs that training had other embeddings than this base has, which the probe's few tokens would miss."""
    rows, trained = embedding_rows(model), saved.record.vocab_size
    if trained == rows:
        return []
    if trained is not None:
        return [f"training had embeddings of {trained:,} rows, and this model has {rows:,}"]
    try:
        own, bases = saved.source.tokenizer(), saved.base.tokenizer()
    except UserError:  # the tokenizer has a check of its own, and a merged model needs no base
        return []
    if own is None or bases is None:
        return []
    added = own.get_vocab().items() - bases.get_vocab().items()
    return [f"the model has no embedding for the added token {token!r}" for token, at in sorted(added) if at >= rows]


def merged_files(saved: SavedModel) -> Check:
    shards = {} if saved.record.merge is None else saved.record.merge.shards
    found = {file.name: sha256(file) for file in sorted(saved.folder.glob("*.safetensors"))}
    problems = [f"{name} is missing" for name in shards if name not in found]
    problems += [f"{name} is not as merge wrote it" for name in found if found[name] != shards.get(name)]
    return from_problems("files", problems, "the weights are as merge wrote them")


def tokenizer_and_template(saved: SavedModel, probe: Probe | None) -> Iterator[Check]:
    if probe is None or not probe.digests:
        why = NO_PROBE if probe is None else "training had none"
        yield from (Check(name, None, why) for name in ("tokenizer", "template"))
        return
    try:
        found = tokenizer_digests(saved.own_tokenizer(), saved.record.prompt)
        why = "the folder has no tokenizer"
    except UserError as error:
        found, why = {}, str(error)
    for name, part in (
        ("tokenizer", "the vocabulary and the tokenization"),
        ("template", "the chat template and its output"),
    ):
        same = found.get(name) == probe.digests.get(name)
        yield Check(name, same, f"{part} are {'' if same else 'not '}those of training" if found else why)


def stock_prompt(saved: SavedModel) -> Iterator[Check]:
    """Whether the template, given a bare question, adds what training gave it. No check where there is nothing."""
    prompt = saved.record.prompt or PromptFormat()
    parts = {
        "system prompt": prompt.system,
        "template arguments": prompt.chat_template_kwargs,
        "date": prompt.template_date,
    }
    needed = " and ".join(name for name, value in parts.items() if value)
    if not needed or prompt.is_text:
        return
    try:
        if (tokenizer := saved.source.tokenizer()) is None:
            return
        expected = Prompter(saved.own_tokenizer(), prompt).encode(Conversation("Hi", system=prompt.system or ""))
    except UserError:  # the tokenizer and the template have checks of their own
        return
    for content in ("Hi", [{"type": "text", "text": "Hi"}]):
        with suppress(Exception):  # a template is a program, and may take only one of the two
            chat: list[Message] = [{"role": "user", "content": content}]
            if tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) == expected:
                yield Check("prompt", True, f"the chat template adds the {needed} of training")
                return
    if not saved.record.template_has_defaults and saved.is_adapter:
        yield Check("prompt", None, f"each request must bring the {needed} of training. `export` writes them in")
    else:
        again = "Export" if saved.is_adapter else "Merge"
        yield Check("prompt", False, f"the chat template lacks the {needed} of training. {again} the adapter again")


def processor(saved: SavedModel) -> Iterator[Check]:
    """No check where training had no image."""
    if (trained := (saved.record.prompt or PromptFormat()).images) is None:
        return
    try:
        is_same = ImageFormat.of(saved.source, trained.model_type).files == trained.files
    except UserError as error:
        yield Check("processor", False, str(error))
        return
    yield Check("processor", is_same, f"images are {'' if is_same else 'not '}resized as in training")


def unlearned_stops(saved: SavedModel, model: nn.Module) -> list[int]:
    """Those that the head cannot tell from other tokens, since nothing has trained their rows."""
    head = output_head(model)
    if not isinstance(head, nn.Linear) or saved.record.trains_head:
        return []
    learned = [token for token in saved.record.stop_token_ids if token < len(head.weight)]
    return untrained_rows(head.weight, learned, zeros=False)


def stop_token(saved: SavedModel, unlearned: Sequence[int]) -> Check:
    learned, file = saved.record.stop_token_ids, saved.folder / GENERATION_FILE
    if not learned:
        return Check("stop token", None, "the export does not say what ended its answers")
    try:
        stops = read_json(file).get("eos_token_id") if file.is_file() else None
    except UserError as error:
        return Check("stop token", False, str(error))
    lost = [token for token in learned if token not in (stops if isinstance(stops, list) else [stops])]
    problems = [f"answers end with token {token}, at which {GENERATION_FILE} does not stop" for token in lost]
    problems += [
        f"the model cannot tell the stop token {token} from other tokens that it never learned. Train with train_tokens"
        for token in unlearned
    ]
    return from_problems(
        "stop token", problems, f"generation stops at token id {', '.join(map(str, learned))}, as in training"
    )
