"""Train a text classifier with LoRA in your own LightningModule, and then load it with stock PEFT."""

import json
from pathlib import Path

import peft
import torch
from lightning import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from lightning_lora import apply_lora
from lightning_lora.callbacks import AdapterExport, LossScaling, PhaseProfiler, WarmupCosine

BASE = "distilbert/distilbert-base-uncased"
TICKETS = Path(__file__).parent / "data" / "tickets.jsonl"  # model-written and model-labelled

Batch = tuple[list[str], torch.Tensor]  # texts, and the index of each one's label


def load_classifier(base: str, labels: list[str]) -> PreTrainedModel:
    return AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(labels)))


class Classifier(LightningModule):
    def __init__(self, base: str, labels: list[str]) -> None:
        super().__init__()
        self.model = apply_lora(load_classifier(base, labels).train(), rank=8, alpha=16)  # the head is trained whole
        self.tokenizer = AutoTokenizer.from_pretrained(base)  # AdapterExport saves it with the adapter

    def forward(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return self.model(**inputs.to(self.device)).logits

    def training_step(self, batch: Batch) -> torch.Tensor:
        texts, labels = batch
        loss = torch.nn.functional.cross_entropy(self(texts), labels)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(texts))
        return loss

    def validation_step(self, batch: Batch) -> None:
        texts, labels = batch
        is_right = self(texts).argmax(-1) == labels
        self.log("val/accuracy", is_right.float().mean(), prog_bar=True, batch_size=len(texts))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def main(base: str = BASE, out: Path = Path("runs/classifier"), epochs: int = 5) -> Classifier:
    seed_everything(0)
    rows = [json.loads(line) for line in TICKETS.read_text(encoding="utf-8").splitlines()]
    teams = [json.loads(row["completion"])["team"] for row in rows]
    labels = sorted(set(teams))
    examples = [(row["prompt"], labels.index(team)) for row, team in zip(rows, teams, strict=True)]
    train, val = random_split(examples, [0.8, 0.2])

    export = AdapterExport(out / "adapter", monitor="val/accuracy", mode="max")
    callbacks = [LossScaling(), WarmupCosine(), PhaseProfiler(out / "profile"), export]
    trainer = Trainer(max_epochs=epochs, callbacks=callbacks, devices=1, logger=False, enable_checkpointing=False)
    module = Classifier(base, labels)
    trainer.fit(module, DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=32))
    print(f"Best validation accuracy: {export.best_score:.0%}")

    model = peft.PeftModel.from_pretrained(load_classifier(base, labels), out / "adapter")
    text = "I was charged twice this month."
    logits = model(**AutoTokenizer.from_pretrained(out / "adapter")(text, return_tensors="pt")).logits
    print(f"{text} -> {labels[logits.argmax()]}")
    return module


if __name__ == "__main__":
    main()
