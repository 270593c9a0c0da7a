"""Teach a vision-language model to name what a photo shows, with your own DataLoader.

    python examples/images.py FOLDER

FOLDER has `train` and `test`. Each holds photos, and a `metadata.csv` of their `file_name` and then their label.
"""

import argparse
import csv
from functools import partial
from pathlib import Path

import torch
from lightning import Trainer, seed_everything
from torch.utils.data import DataLoader
from transformers import AutoProcessor, BatchFeature, ProcessorMixin
from transformers.image_utils import load_image

from lightning_lora import LoRAModule
from lightning_lora.callbacks import AdapterExport, WarmupCosine

QUESTION = "What is this?"
Photo = tuple[Path, str]  # with its label


def read_photos(folder: Path) -> list[Photo]:
    with (folder / "metadata.csv").open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    return [(folder / name, label) for name, label in rows]


def encode(processor: ProcessorMixin, photos: list[Photo], question: str, *, with_answers: bool) -> BatchFeature:
    texts = []
    for _, label in photos:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        if with_answers:
            chat.append({"role": "assistant", "content": [{"type": "text", "text": label}]})
        texts.append(processor.apply_chat_template(chat, add_generation_prompt=not with_answers))
    images = [[load_image(str(path))] for path, _ in photos]  # upright, and in RGB
    options = {"padding": True, "padding_side": "right", "add_special_tokens": False}
    return processor(text=texts, images=images, return_tensors="pt", **options)


def collate(processor: ProcessorMixin, photos: list[Photo]) -> dict[str, torch.Tensor]:
    """With the loss on the answers."""
    batch = encode(processor, photos, QUESTION, with_answers=True)
    prompt_lengths = encode(processor, photos, QUESTION, with_answers=False).attention_mask.sum(1, keepdim=True)
    is_prompt = torch.arange(batch.input_ids.shape[1]) < prompt_lengths
    return {**batch, "labels": batch.input_ids.masked_fill(is_prompt, -100)}


@torch.no_grad()
def accuracy(module: LoRAModule, processor: ProcessorMixin, photos: list[Photo], question: str) -> float:
    model, right = module.model.eval(), 0
    for photo in photos:
        inputs = encode(processor, [photo], question, with_answers=False).to(model.device, model.dtype)
        output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        answer = processor.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        right += answer.strip(" .\n").lower() == photo[1].lower()
    return right / len(photos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/images"))
    options = parser.parse_args()
    train, test = read_photos(options.folder / "train"), read_photos(options.folder / "test")

    seed_everything(0)
    processor = AutoProcessor.from_pretrained(options.base, do_image_splitting=False)  # or a photo becomes 17 tiles
    module = LoRAModule(options.base, lr=1e-3)
    loader = DataLoader(train, batch_size=8, shuffle=True, collate_fn=partial(collate, processor))
    callbacks = [WarmupCosine(), AdapterExport(options.out / "adapter")]
    Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False, callbacks=callbacks).fit(module, loader)
    processor.save_pretrained(options.out / "adapter")  # whoever serves the adapter needs these settings

    labels = ", ".join(sorted({label for _, label in train}))
    with module.adapter_disabled():
        before = accuracy(module, processor, test, f"{QUESTION} Answer with one of: {labels}.")
    print(f"The base, told the labels: {before:.0%}. Tuned: {accuracy(module, processor, test, QUESTION):.0%}.")


if __name__ == "__main__":
    main()
