"""`README.md` for an adapter or a merged model. It holds counts, settings and results, and nothing of the data."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCardData, metadata_load, try_to_load_from_cache
from transformers import PreTrainedConfig

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._export.card_results import with_results
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.quantized.config import dequantized_method
from lightning_lora._models.structure import published_class_name
from lightning_lora._stored.adapter_record import AdapterRecord, DataSummary
from lightning_lora._system.files import AnyPath, exists, write_text
from lightning_lora._system.logging import notice
from lightning_lora._system.transformers_internals import is_remote_code
from lightning_lora._system.types import Json

CARD_FILE = "README.md"
_MARK = "<!-- Written by lightning-lora. Delete this line to keep your edits through the next export. -->"
_ONE_WORD = re.compile(r"[\w.+/:#%?=&~-]+")
_TRAINING = {
    "started_from": "Started from",
    "objective": "Objective",
    "beta": "Beta",
    "optimizer": "Optimizer",
    "lr": "Peak learning rate",
    "weight_decay": "Weight decay",
    "rows_per_step": "Examples in a step",
}
_FOLDER = "folder = '.'  # this folder, or its hub id"


@dataclass
class LoadOptions:
    """How the card's code loads the model."""

    has_tokenizer: bool
    auto_class: str = "AutoModelForCausalLM"
    trust_argument: str = ""
    skip_modules: list[str] | None = None  # for BitsAndBytesConfig
    can_quantize: bool = True  # whether transformers would quantize the layers that training did
    is_dequantized: bool = False  # whether the base is stored in a form that training dequantized
    is_causal: bool = True
    head_arguments: str = ""
    vocabulary: int | None = None  # the rows to resize the base to

    @classmethod
    def of(cls, config: PreTrainedConfig, has_tokenizer: bool) -> "LoadOptions":
        trust_argument = ", trust_remote_code=True" if is_remote_code(type(config)) else ""
        is_dequantized = dequantized_method(config) is not None
        return cls(has_tokenizer, published_class_name(config), trust_argument, is_dequantized=is_dequantized)

    @classmethod
    def for_task(cls, model_class: type | None, config: object, has_tokenizer: bool) -> "LoadOptions":
        """For a model that is no causal language model. Only a class of transformers can be named."""
        name = model_class.__name__ if model_class and not is_remote_code(model_class) else ""
        options = cls(has_tokenizer, name, is_causal=False)
        if isinstance(config, PreTrainedConfig) and "Classification" in name:
            labels = dict(config.id2label or {})
            is_named = any(label != f"LABEL_{index}" for index, label in labels.items())
            head = f"id2label={labels!r}" if is_named else f"num_labels={config.num_labels}"
            options.head_arguments = f", {head}, ignore_mismatched_sizes=True"
        return options


class _BaseOfCard(NamedTuple):
    name: str | None
    revision: str | None


def is_replaceable(card: AnyPath) -> bool:
    return not exists(card) or _MARK.encode() in card.read_bytes()


def add_results(folder: AnyPath, results: Sequence[EvalResult]) -> None:
    """To the folder's card, unless the user has taken that over."""
    if exists(card := folder / CARD_FILE) and is_replaceable(card):
        try:
            text = with_results(card.read_text(encoding="utf-8-sig"), results)
        except (ValueError, yaml.YAMLError) as error:
            notice(f"The results are not added to {card}, whose metadata cannot be read ({type(error).__name__}).")
        else:
            write_text(card, text)


def without_path(card: Path, base: str) -> None:
    """Takes the base's folder out of a copy of a card that names it."""
    if card.is_file() and repr(base).encode() in (content := card.read_bytes()):
        card.write_bytes(content.replace(repr(base).encode(), b"'path/to/base'"))


def adapter_card(config: Json, record: AdapterRecord, options: LoadOptions, *, rslora: bool) -> str:
    is_beyond_peft = options.is_dequantized or (record.quantize and (record.nf4_experts or not options.can_quantize))
    code = _merging_code(options) if is_beyond_peft and options.is_causal else _peft_code(config, record, options)
    code = _with_generation(code, record.prompt, options)
    base = _BaseOfCard(config.get("base_model_name_or_path"), config.get("revision"))
    return _card(base, _adapter_facts(config, rslora=rslora), record, code, is_causal=options.is_causal)


def merged_card(config: Json, record: AdapterRecord, options: LoadOptions, base: ModelSource, *, rslora: bool) -> str:
    """`config` is the adapter's."""
    assert record.merge is not None
    code = [f"from transformers import {options.auto_class}, AutoTokenizer", "", _FOLDER]
    code.append(f"model = {options.auto_class}.from_pretrained(folder{options.trust_argument})")
    weights = (
        "other weights than those of training" if record.merge.has_other_base else f"the {record.merge.weights} weights"
    )
    facts = {"Merged into": weights, "Stored in": record.merge.dtype}
    facts |= _adapter_facts(config, rslora=rslora)
    code = _with_generation(code, record.prompt, options)
    return _card(_BaseOfCard(base.name, base.revision), facts, record, code)


def _peft_code(config: Json, record: AdapterRecord, options: LoadOptions) -> list[str]:
    if not options.auto_class:
        setup = [_FOLDER, "base = ...  # the model as it was before it got LoRA layers"]
        return ["from peft import PeftModel", "", *setup, "model = PeftModel.from_pretrained(base, folder)"]
    from_peft = ["PeftModel"]
    from_transformers = [options.auto_class, *(["AutoTokenizer"] if options.is_causal else [])]
    code, base = [_FOLDER], config.get("base_model_name_or_path")
    arguments = repr(base or "path/to/base")
    if base and not _is_hub_id(base):
        from_peft.insert(0, "PeftConfig")
        code.append("base_folder = PeftConfig.from_pretrained(folder).base_model_name_or_path  # or where it is now")
        arguments = "base_folder"
    if revision := config.get("revision"):
        arguments += f", revision={revision!r}"
    arguments += f", dtype={record.dtype!r}{options.trust_argument}{options.head_arguments}"
    if record.quantize:
        nf4 = f"load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant={record.double_quant}"
        nf4 += f", bnb_4bit_compute_dtype={record.dtype!r}"
        if options.skip_modules:
            nf4 += f", llm_int8_skip_modules={options.skip_modules!r}"
        from_transformers.append("BitsAndBytesConfig")
        code.append(f"nf4 = BitsAndBytesConfig({nf4})  # on any other form of the base, this is another model")
        arguments += ", quantization_config=nf4"
    code.append(f"base = {options.auto_class}.from_pretrained({arguments})")
    if options.vocabulary:
        code.append(f"base.resize_token_embeddings({options.vocabulary})")
    code.append("model = PeftModel.from_pretrained(base, folder)")
    if record.quantize:
        code.append("for layer in model.modules():  # in eval mode, some CPUs repack NF4 weights and misread them")
        code.append("    layer.training = hasattr(layer, 'quant_state')")
    return [
        f"from peft import {', '.join(from_peft)}",
        f"from transformers import {', '.join(from_transformers)}",
        "",
        *code,
    ]


def _merging_code(options: LoadOptions) -> list[str]:
    problem = "may not dequantize this base" if options.is_dequantized else "cannot run this base in NF4"
    return [
        "from tempfile import mkdtemp",
        "",
        "from lightning_lora.commands import merge",
        f"from transformers import {options.auto_class}, AutoTokenizer",
        "",
        _FOLDER,
        f"# transformers {problem} as training did, so the adapter is merged into those weights.",
        f"folder = merge(folder, mkdtemp(){options.trust_argument})['out']",
        f"model = {options.auto_class}.from_pretrained(folder{options.trust_argument})",
    ]


def _is_hub_id(base: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base)) and not os.path.isdir(base)


def _adapter_facts(config: Json, *, rslora: bool) -> Json:
    facts = {"Rank": config.get("r"), "Alpha": config.get("lora_alpha"), "rsLoRA": config.get("use_rslora")}
    if rslora and not facts["rsLoRA"]:
        facts["rsLoRA"] = "Yes. The alpha above is the training alpha times the square root of the rank"
    if isinstance(targets := config.get("target_modules"), list):
        facts["Target layers"] = ", ".join(sorted({target.rpartition(".")[2] for target in targets}))
    rows = config.get("trainable_token_indices") or {}
    return facts | {
        "Target parameters": ", ".join(
            sorted({".".join(name.split(".")[-2:]) for name in config.get("target_parameters") or ()})
        ),
        "DoRA": config.get("use_dora"),
        "Trained tokens": max(map(len, rows.values()), default=0) if isinstance(rows, dict) else len(rows),
        "Dropout": config.get("lora_dropout"),
        "Saved whole": ", ".join(config.get("modules_to_save") or ()),
    }


def _licence(base: str | None, revision: str | None) -> dict[str, str]:
    """From the base's own card, if that is on this disk. Loading a base fetches it."""
    try:
        is_folder = os.path.isdir(base or "")
        card = (
            os.path.join(base or "", CARD_FILE)
            if is_folder
            else try_to_load_from_cache(base or "", CARD_FILE, revision=revision)
        )
        metadata = (metadata_load(card) if isinstance(card, str) else None) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    found = {name: metadata.get(name) for name in ("license", "license_name", "license_link")}
    found = {name: value[0] if isinstance(value, list) and value else value for name, value in found.items()}
    licence = {name: value for name, value in found.items() if isinstance(value, str) and _ONE_WORD.fullmatch(value)}
    if "://" not in licence.get("license_link", "://"):  # a file beside the base's card
        link = licence.pop("license_link")
        licence |= {} if is_folder else {"license_link": f"https://huggingface.co/{base}/blob/main/{link}"}
    return licence


def _with_generation(loading: list[str], prompt: PromptFormat | None, options: LoadOptions) -> list[str]:
    if prompt is None or prompt.images is None:
        return loading + _generation_code(prompt, options)
    parts = [{"type": "image", "path": "photo.jpg"}]
    parts += [] if prompt.asks_with_images_alone else [{"type": "text", "text": "What is this?"}]
    arguments = "add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors='pt'"
    remark = "  # training asked with the image alone" * prompt.asks_with_images_alone
    return [
        *(line.replace("AutoTokenizer", "AutoProcessor") if line.startswith("from ") else line for line in loading),
        "processor = AutoProcessor.from_pretrained(folder)  # it resizes images as training did",
        "",
        f"chat = [{{'role': 'user', 'content': {parts!r}}}]{remark}",
        f"inputs = processor.apply_chat_template(chat, {arguments}).to(model.device, model.dtype)",
        f"output = model.generate(**inputs, max_new_tokens=64, eos_token_id={prompt.stop_token_ids!r})",
        "print(processor.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True).strip())",
    ]


def _generation_code(prompt: PromptFormat | None, options: LoadOptions) -> list[str]:
    if not (options.has_tokenizer and options.is_causal):
        return []
    lines = ["tokenizer = AutoTokenizer.from_pretrained(folder)", ""]
    if prompt is None or prompt.is_text:
        lines.append("inputs = tokenizer('Hello', return_tensors='pt')")
    else:
        if prompt.system or prompt.chat_template_kwargs:
            lines.append("# The chat template adds the system prompt and the arguments of training.")
        if prompt.sources:
            lines.append("# lightning_lora.json lists each source's system prompt, and how its prompts were built.")
        lines += [
            "chat = [{'role': 'user', 'content': 'Hello'}]",
            "inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt')",
        ]
    stops = f", eos_token_id={prompt.stop_token_ids!r}" if prompt and prompt.stop_token_ids else ""
    lines.append(f"output = model.generate(**inputs.to(model.device), max_new_tokens=64{stops})")
    lines.append("print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))")
    return lines


def _card(base: _BaseOfCard, facts: Json, record: AdapterRecord, code: list[str], *, is_causal: bool = True) -> str:
    title = "Merged LoRA model" if record.merge else "LoRA adapter"
    relation = None
    if base.name and _is_hub_id(base.name):
        title += f" of {base.name}"
        relation = "finetune" if record.merge else "adapter"
    licence = _licence(*base)
    objective, data = record.training.objective, record.data or DataSummary()
    task = "image-text-to-text" if record.prompt and record.prompt.images else "text-generation"
    metadata = ModelCardData(
        base_model=base.name if relation else None,  # the hub refuses one that is not a hub id
        base_model_relation=relation,
        library_name="transformers" if record.merge else "peft",
        pipeline_tag=task if is_causal else None,
        tags=[tag for tag in ("lora", record.quantize and "qlora", objective, "lightning-lora") if tag],
        license=licence.get("license"),
        license_name=licence.get("license_name"),
        license_link=licence.get("license_link"),
    )
    facts["Base in training"] = f"NF4 and {record.dtype}" if record.quantize and record.dtype else record.dtype
    facts |= {title: getattr(record.training, name) for name, title in _TRAINING.items()}
    unit = "pairs" if data.preference == "pairs" else "examples"
    facts |= {"Steps": record.step, f"Training {unit}": data.examples}
    facts |= {
        "Most tokens in an example": data.max_length if data.truncates else data.longest,
        "Turns learned": data.train_on,
    }
    facts["Licence of the base"] = (
        licence.get("license_name") or licence.get("license") or "Not known. See the base model"
    )
    table = "".join(f"| {name} | {value} |\n" for name, value in facts.items() if value)
    listing = "\n".join(code)
    check = "\n`lightning-lora verify FOLDER` checks that these files reproduce the trained model's outputs.\n"
    return (
        f"---\n{metadata.to_yaml()}\n---\n{_MARK}\n\n# {title}\n\n"
        f"| Setting | Value |\n|---|---|\n{table}\n## Use\n\n```python\n{listing}\n```\n{check if is_causal else ''}"
    )
