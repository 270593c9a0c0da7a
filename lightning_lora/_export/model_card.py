"""`README.md` for an adapter or a merged model. It holds counts and settings, and nothing of the data."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from huggingface_hub import ModelCardData
from transformers import PreTrainedConfig

from lightning_lora._export.record import Record
from lightning_lora._models.wrappers import published_class_name
from lightning_lora._system.files import Place, exists

CARD_FILE = "README.md"
_MARK = "<!-- Written by lightning-lora. Delete this line to keep your edits through the next export. -->"


def is_replaceable(card: Place) -> bool:
    return not exists(card) or _MARK.encode() in card.read_bytes()


class Loading(NamedTuple):
    """What stock transformers needs in order to load a model."""

    auto_class: str = "AutoModelForCausalLM"
    remote_code: bool = False
    skip_modules: list[str] | None = None  # for BitsAndBytesConfig
    quantizes: bool = True  # whether transformers would quantize the layers that training did

    @property
    def options(self) -> str:
        return ", trust_remote_code=True" * self.remote_code


def loading_for(config: PreTrainedConfig) -> Loading:
    return Loading(published_class_name(config), type(config).__module__.startswith("transformers_modules"))


def adapter_card(
    config: Mapping[str, Any], record: Record, loading: Loading, *, has_tokenizer: bool, rslora: bool
) -> str:
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    options = f", revision={revision!r}" * bool(revision) + f", dtype={record.dtype!r}{loading.options}"
    imports = f"{loading.auto_class}, AutoTokenizer"
    lines = [f"base = {loading.auto_class}.from_pretrained({base or 'path/to/base'!r}{options})"]
    if record.quantize and not loading.quantizes:
        lines.insert(0, "# Training saw this base in NF4, which transformers cannot do. A merge is the trained model.")
    elif record.quantize:
        imports += ", BitsAndBytesConfig"
        nf4 = f"load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant={record.double_quant}"
        nf4 += f", llm_int8_skip_modules={loading.skip_modules!r}" * bool(loading.skip_modules)
        lines = [f"nf4 = BitsAndBytesConfig({nf4})", f"{lines[0][:-1]}, quantization_config=nf4)"]
    code = ["from peft import PeftModel", f"from transformers import {imports}", "", _FOLDER, *lines]
    code += ["model = PeftModel.from_pretrained(base, folder)", *(_asking(record.data) if has_tokenizer else [])]
    facts = {"Rank": config.get("r"), "Alpha": config.get("lora_alpha"), "rsLoRA": config.get("use_rslora")}
    if rslora and not facts["rsLoRA"]:
        facts["rsLoRA"] = "Yes. The alpha above is that of training times the square root of the rank"
    return _card("LoRA adapter", base, "adapter", "peft", facts, record, code)


def merged_card(record: Record, loading: Loading, *, has_tokenizer: bool) -> str:
    code = [f"from transformers import {loading.auto_class}, AutoTokenizer", "", _FOLDER]
    code += [f"model = {loading.auto_class}.from_pretrained(folder{loading.options})"]
    code += _asking(record.data) if has_tokenizer else []
    merge = record.merge
    facts = {"Merged into": f"the {merge['weights']} weights", "Stored in": merge["dtype"]}
    return _card("Merged LoRA model", merge["base"], "finetune", "transformers", facts, record, code)


_FOLDER = "folder = '.'  # this folder, or its hub id"


def _asking(data: Mapping[str, Any]) -> list[str]:
    lines = ["tokenizer = AutoTokenizer.from_pretrained(folder)", ""]
    if data.get("format", "text") == "text":
        lines.append("inputs = tokenizer('Hello', return_tensors='pt')")
    else:
        arguments = data.get("chat_template_kwargs", {})
        # An argument that is text may be the user's own.
        shown = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
        extra = f", **{shown!r}" * bool(shown)
        if shown != arguments:
            lines.append("# lightning_lora.json lists further chat_template_kwargs that were used in training.")
        lines += [
            "chat = [{'role': 'user', 'content': 'Hello'}]",
            f"inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt'{extra})",
        ]
    stops = f", eos_token_id={data['stop_token_ids']!r}" if data.get("stop_token_ids") else ""
    return [
        *lines,
        f"output = model.generate(**inputs.to(model.device), max_new_tokens=64{stops})",
        "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
    ]


def _card(
    title: str, base: Any, relation: str, library: str, facts: dict[str, Any], record: Record, code: list[str]
) -> str:
    # The hub refuses a card whose base_model is not one of its ids.
    on_hub = bool(base and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not os.path.isdir(base))
    metadata = ModelCardData(
        base_model=base if on_hub else None,
        base_model_relation=relation if on_hub else None,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["lora", *(["qlora"] if record.quantize else []), "lightning-lora"],
    )
    trained_in = record.dtype and f"{'NF4 and ' * bool(record.quantize)}{record.dtype}"
    facts = facts | {"Base in training": trained_in, "Steps": record.step}
    facts["Training examples"] = record.data.get("train_examples")
    table = "".join(f"| {name} | {value} |\n" for name, value in facts.items() if value)
    listing = "\n".join(code)
    return (
        f"---\n{metadata.to_yaml()}\n---\n{_MARK}\n\n# {title}{f' of {base}' * on_hub}\n\n"
        f"| Setting | Value |\n|---|---|\n{table}\n## Use\n\n```python\n{listing}\n```\n\n"
        "`lightning-lora verify FOLDER` checks these files against what the model gave when it was trained.\n"
    )
