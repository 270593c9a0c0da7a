"""Seconds to train on a folder of labelled photos, beside TRL, and the loss that each adapter then has.

    python -m benchmarks.images FOLDER

FOLDER has `train` and `test`, each with a `metadata.csv` of `file_name` and a label. Both tools get one tile for each
photo, LoRA on the decoder's linear layers, and the same rate, schedule and batch size. The clock starts before the
model and the data load. Stock transformers and PEFT measure both losses, on `test`.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_BATCH_SIZE, _RATE, _WARMUP_STEPS = 8, 1e-3, 3
_DECODER = r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"
_QUESTION = [{"role": "user", "content": [{"type": "image"}]}]


def photos(folder: Path) -> list[tuple[str, str]]:
    with (folder / "metadata.csv").open(encoding="utf-8-sig", newline="") as file:
        return [(str(folder / name), label) for name, label in list(csv.reader(file))[1:]]


def answer(label: str) -> list[dict[str, object]]:
    return [{"role": "assistant", "content": [{"type": "text", "text": label}]}]


def stopwatch() -> tuple[list[float], Callable[..., None]]:
    began, laps = time.perf_counter(), list[float]()
    return laps, lambda *_, **__: laps.append(time.perf_counter() - began)


def ours(options: argparse.Namespace, out: str) -> list[float]:
    from lightning import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import InstructionDataModule, LoRAModule
    from lightning_lora.callbacks import WarmupCosine

    laps, lap = stopwatch()
    module = LoRAModule(options.model, lr=_RATE, dtype=options.dtype, train_tokens=None)
    data = InstructionDataModule(options.folder / "train", val_fraction=0, batch_size=_BATCH_SIZE)
    callbacks = [WarmupCosine(_WARMUP_STEPS), LambdaCallback(on_train_epoch_end=lap)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=options.epochs, gradient_clip_val=1, devices=1, callbacks=callbacks, **quiet).fit(module, data)
    module.save_adapter(out)
    return laps


def trl(options: argparse.Namespace, out: str) -> list[float]:
    """Without its default of gradient checkpointing, which is slower."""
    import datasets
    import peft
    import torch
    from transformers import AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    laps, lap = stopwatch()
    rows = [
        {"prompt": _QUESTION, "completion": answer(label), "image": path}
        for path, label in photos(options.folder / "train")
    ]
    config = SFTConfig(
        out,
        model_init_kwargs={"dtype": options.dtype},
        use_cpu=not torch.cuda.is_available(),
        bf16=options.dtype == "bfloat16",
        gradient_checkpointing=False,
        max_length=None,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=_BATCH_SIZE,
        learning_rate=_RATE,
        lr_scheduler_type="cosine",
        warmup_steps=_WARMUP_STEPS,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        options.model,
        config,
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        processing_class=AutoProcessor.from_pretrained(
            options.model, do_image_splitting=False, size={"longest_edge": 512}
        ),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=_DECODER),
        callbacks=[type("Lap", (TrainerCallback,), {"on_epoch_end": lap})()],
    )
    trainer.train()
    trainer.model.save_pretrained(out)
    return laps


def losses(options: argparse.Namespace, adapters: dict[str, str]) -> dict[str, float]:
    """The mean over the tokens of the answers, with their stop token."""
    import peft
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.image_utils import load_image

    processor = AutoProcessor.from_pretrained(adapters["ours"])
    base = AutoModelForImageTextToText.from_pretrained(options.model, dtype=options.dtype)
    model = peft.PeftModel.from_pretrained(base, adapters["ours"], "ours")
    model.load_adapter(adapters["trl"], "trl")
    found: dict[str, list[torch.Tensor]] = {name: [] for name in adapters}
    for path, label in photos(options.folder / "test"):
        texts = [processor.apply_chat_template(_QUESTION, add_generation_prompt=True)]
        texts.append(processor.apply_chat_template(_QUESTION + answer(label)).rstrip("\n"))
        asked, whole = (processor([load_image(path)], text, return_tensors="pt") for text in texts)
        start = asked.input_ids.shape[1]
        with torch.no_grad():
            features = base.model.get_image_features(whole.pixel_values.to(base.dtype), return_dict=True)
            for name, own in found.items():
                model.set_adapter(name)
                logits = model(input_ids=whole.input_ids, mm_encoder_outputs={"image": features}).logits[0].float()
                own += torch.nn.functional.cross_entropy(
                    logits[start - 1 : -1], whole.input_ids[0, start:], reduction="none"
                )
    return {name: float(torch.stack(own).mean()) for name, own in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        tool, out = options.child
        Path(f"{out}.json").write_text(json.dumps({"ours": ours, "trl": trl}[tool](options, out)))
        return
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            adapters = {tool: f"{folder}/{tool}" for tool in ("ours", "trl")}
            for tool, out in adapters.items():
                command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", tool, out]
                subprocess.run(command, check=True, stdout=sys.stderr)
            for tool, loss in losses(options, adapters).items():
                laps = json.loads(Path(f"{adapters[tool]}.json").read_text())
                print(f"{tool}: epochs end after {', '.join(f'{lap:.0f}' for lap in laps)} s; test loss {loss:.4f}")


if __name__ == "__main__":
    main()
