"""Use lightning-lora's layers and callbacks with your own LightningModule and DataLoader."""

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from lightning_lora import apply_lora, load_base
from lightning_lora.callbacks import AdapterExport, LossScaling, WarmupCosine

BASE = "distilbert/distilgpt2"


class Mine(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = apply_lora(load_base(BASE, quantize="nf4"), rank=8, alpha=16, targets="attention")
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)

    def training_step(self, text: str) -> torch.Tensor:
        ids = self.tokenizer(text, return_tensors="pt").input_ids.to(self.device)
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("loss", loss, prog_bar=True, batch_size=1)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-3)


if __name__ == "__main__":
    texts = [f"{n} sheep jumped the fence, and then there were {n + 1}." for n in range(20)]
    callbacks = [LossScaling(), WarmupCosine(), AdapterExport("runs/own-module/adapter")]
    trainer = Trainer(max_epochs=1, callbacks=callbacks, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Mine(), DataLoader(texts, batch_size=None))
