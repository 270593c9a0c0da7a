"""The results in a model card: the hub's `model-index` metadata, and a table of the same figures."""

import re
from collections.abc import Mapping, Sequence
from math import isfinite

import yaml
from huggingface_hub import EvalResult, ModelCard

from lightning_lora._stored.adapter_record import AdapterRecord

_SECTION = re.compile(r"(?:^## Results\n.*?)?(?=^## Use\n)", re.DOTALL | re.MULTILINE)
_PLAIN_NAME = re.compile(r"\w+")  # which leaves out the names of JSON fields and of sources, since they are the user's


def measured(values: Mapping[str, float], split: str, kind: str, description: str) -> list[EvalResult]:
    """Results replace earlier ones of the same `split` and `kind`."""
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type="custom",
            dataset_name=description,
            dataset_split=split,
            dataset_config=kind,
            metric_type=name,
            metric_name="token accuracy" if name == "accuracy" and kind == "tokens" else name,
            metric_value=round(value, 4),
        )
        for name, value in values.items()
        if _PLAIN_NAME.fullmatch(name) and isfinite(value)
    ]


def validated(record: AdapterRecord) -> list[EvalResult]:
    """The results of training's own validation, if that was of the exported step."""
    found = record.training.validation
    if found is None or found.step != record.step:
        return []
    sampled = measured(found.task, "validation", "sample", f"Validation sample in training ({found.rows:,})")
    return [*measured(found.tokens, "validation", "tokens", "Validation data"), *sampled]


def results_in(card: str) -> list[EvalResult]:
    try:
        return ModelCard(card).data.get("eval_results") or []
    except (ValueError, AttributeError, yaml.YAMLError):  # another tool's card may hold anything
        return []


def with_results(card: str, results: Sequence[EvalResult]) -> str:
    if not results:
        return card
    replaced = {result.unique_identifier for result in results}
    results = [*(old for old in results_in(card) if old.unique_identifier not in replaced), *results]
    parsed = ModelCard(card)
    title = re.search(r"^# (.+)", parsed.text, re.MULTILINE)
    parsed.data["model_name"], parsed.data["eval_results"] = title[1] if title else "LoRA", list(results)
    rows = "".join(f"| {one.dataset_name} | {one.metric_name} | {one.metric_value} |\n" for one in results)
    section = f"## Results\n\n| Data | Metric | Value |\n|---|---|---|\n{rows}\n"
    parsed.text = _SECTION.sub(lambda _: section, parsed.text, count=1)
    return str(parsed)
