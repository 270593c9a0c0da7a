"""Run fit, stock PEFT, generate, merge, GGUF export and verify on one architecture."""

import logging
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from lightning import Trainer

from benchmarks.architectures.small import save_small
from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError

PASSED, REFUSED, FAILED, NOT_BUILT = "passed", "refused", "failed", "not built"
_ROWS = [{"prompt": f"Count to {count}.", "completion": " ".join(map(str, range(count)))} for count in (2, 3, 5, 4)]
_IDS = torch.arange(40, 60)[None]
_EXTRAS = {
    "experts": {"targets": ["all-linear", "experts"]},
    "DoRA": {"dora": True},
    "new tokens": {
        "new_tokens": [*(f"<new{number}>" for number in range(30)), "Count"]
    },  # more than there are rows for
    "token rows": {"train_tokens": ["<|end|>", "C"]},
}


@dataclass
class Result:
    architecture: str
    nf4: bool
    dtype: str
    outcome: str = FAILED
    stage: str = "build"  # the last stage that started
    detail: str = ""
    layout: str = ""
    extras: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    is_multimodal: bool = False
    serves: list[str] = field(default_factory=list)


def check_architecture(name: str, dtype: str = "float32") -> list[Result]:
    """Return two results: unquantized with as many extras as the model takes, and in NF4."""
    variants = (False, True)
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        try:
            save_small(name, base)
            _load_stock(base).generate(input_ids=_IDS, max_new_tokens=2)
        except Exception as error:  # caused by transformers or the shrunk config, not by training
            return [Result(name, nf4, dtype, NOT_BUILT, detail=_one_line(error)) for nf4 in variants]
        experts = ["experts"] if expert_layers(_load_stock(base)) else []
        for tokens in (["new tokens"], ["token rows"], []):
            plain = _check(
                Result(name, False, dtype, extras=[*(experts or ["DoRA"]), *tokens]), base, Path(scratch, "run")
            )
            if plain.outcome != REFUSED:
                break
        return [plain, _check(Result(name, True, dtype, extras=experts), base, Path(scratch, "run-nf4"))]


def _check(result: Result, base: Path, folder: Path) -> Result:
    trainer = Trainer(
        accelerator="cpu",
        max_steps=2,
        callbacks=[AdapterExport(folder / "adapter")],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        with _noting(result.notices):
            for stage in _stages(result, trainer, base, folder):
                result.stage = stage
        result.outcome = PASSED
    except Exception as error:
        before_training = result.stage in ("plan", "fit") and trainer.global_step == 0
        result.outcome = REFUSED if isinstance(error, UserError) and before_training else FAILED
        result.detail = _one_line(error).replace(f"{base.parent}/", "")
    return result


def _stages(result: Result, trainer: Trainer, base: Path, folder: Path) -> Iterator[str]:
    """Yields each stage's name before running it."""
    adapter, merged = folder / "adapter", folder / "merged"
    quantize = "nf4" if result.nf4 else None
    tolerance = 1e-3 if result.dtype == "float32" else 0.1
    extras = {name: value for extra in result.extras for name, value in _EXTRAS[extra].items()}
    config = transformers.AutoConfig.from_pretrained(base)
    result.is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    yield "plan"
    plan = commands.plan(str(base), quantize=quantize, dtype=result.dtype, max_length=64, trainer=trainer, **extras)

    yield "fit"
    torch.manual_seed(0)
    module = LoRAModule(base, quantize=quantize, dtype=result.dtype, rank=4, lr=1e-2, **extras)
    trainer.fit(module, InstructionDataModule(_ROWS, batch_size=2, val_fraction=0))
    result.layout = module.execution_path()["layout"]

    yield "peft"
    stock = _run_model_card(adapter)
    if result.nf4:  # Linear4bit is inexact on a CPU, so `verify` checks the outputs instead
        for layer in stock.modules():  # in eval mode, a CPU with bf16 takes a kernel that refuses such narrow layers
            layer.training = hasattr(layer, "quant_state")
        stock(input_ids=_IDS, use_cache=False)
    else:
        _assert_close(stock, module.eval().model, "PEFT's model", tolerance)
        _assert_same_loss(stock, module, tolerance / 10)

    yield "verify"
    _assert_verified(adapter)

    yield "generate"
    commands.generate(adapter, "Count to 2.", max_new_tokens=2, device="cpu")

    yield "merge"
    commands.merge(adapter, merged)
    _assert_close(_run_model_card(merged), module.eval().model, "the merged model", tolerance)

    yield "verify merged"
    _assert_verified(merged)
    result.serves = ["PEFT", "merged"]

    yield "gguf"
    result.serves += _gguf_ways(adapter, folder / "gguf")
    for way in ("GGUF", "Ollama"):
        if (way in result.serves) != (plan["serving"][way.lower()] is None):
            raise AssertionError(f"plan and export disagree on {way}")


def _gguf_ways(adapter: Path, folder: Path) -> list[str]:
    """Without llama.cpp, the file is only written."""
    try:
        exported = commands.export(adapter, folder, format="gguf", quantize="f32")
    except UnsupportedError:
        return []
    if shutil.which("llama-server"):
        _assert_verified(folder)
    return ["GGUF", "Ollama"] if exported["modelfile"] else ["GGUF"]


def _load_stock(folder: Path) -> torch.nn.Module:
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder)


def _run_model_card(folder: Path) -> torch.nn.Module:
    """Load the model by running the code in its model card."""
    code = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[0]
    loading = code.replace("folder = '.'", f"folder = {str(folder)!r}").partition("\ntokenizer = ")[0]
    names: dict[str, torch.nn.Module] = {}
    exec(loading, names)
    return names["model"]


@torch.no_grad()
def _assert_close(model: torch.nn.Module, trained: torch.nn.Module, name: str, tolerance: float) -> None:
    found, expected = (m(input_ids=_IDS, use_cache=False).logits.float().log_softmax(-1) for m in (model, trained))
    if not (gap := float((found - expected).square().mean().sqrt())) < tolerance:
        raise AssertionError(f"{name} differs from the trained one by {gap:.2g}")


@torch.no_grad()
def _assert_same_loss(stock: torch.nn.Module, module: LoRAModule, tolerance: float) -> None:
    """Compare training_step on two rows with a shared prefix against PEFT on one row at a time."""
    rows = torch.cat([_IDS, torch.cat([_IDS[:, :8], _IDS[:, 8:] + 30], dim=1)])
    logits = torch.cat([stock(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows])
    expected = float(torch.nn.functional.cross_entropy(logits.float(), rows[:, 1:].flatten()))
    if not abs((found := float(module.training_step({"input_ids": rows}))) - expected) < tolerance:
        raise AssertionError(f"the loss is {found:.6f} in training and {expected:.6f} in PEFT")


def _assert_verified(folder: Path) -> None:
    if wrong := [check for check in commands.verify(folder)["checks"] if not check["passed"]]:
        raise AssertionError("; ".join(f"{check['name']}: {check['detail']}" for check in wrong))


@contextmanager
def _noting(notices: list[str]) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        notices.append(record.getMessage())
        return False

    logger = logging.getLogger("lightning_lora")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    if isinstance(error, UserError | AssertionError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {text} ({Path(place.filename).name}:{place.lineno})"
