"""QLoRA on SmolLM2-135M-Instruct: learn to route support tickets, and print the score before and after.

The tickets in data/ are model-written.
"""

import logging
import warnings
from pathlib import Path

from lightning import Trainer, seed_everything

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, WarmupCosine
from lightning_lora.commands import evaluate

DATA = Path(__file__).parent / "data"
MESSAGE = "My order should have come yesterday and the party is tonight!"
ADAPTER = "runs/demo/adapter"

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning.pytorch")
seed_everything(0, verbose=False)

module = LoRAModule("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="nf4", lr=1e-3)
data = InstructionDataModule(DATA / "tickets.jsonl", val_fraction=0.1)
before = module.generate(MESSAGE, max_new_tokens=24)

callbacks = [WarmupCosine(), AdapterExport(ADAPTER)]
trainer = Trainer(max_epochs=5, callbacks=callbacks, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(module, data)

print(f"\nMessage: {MESSAGE}\nBefore:  {before}\nAfter:   {module.generate(MESSAGE, max_new_tokens=24)}")

result = evaluate(ADAPTER, data=DATA / "tickets_test.jsonl", out="runs/demo/answers.jsonl")
base, tuned = (result[model]["exact_match"] for model in ("base", "tuned"))
print(f"\nExact match on {result['rows']} held-out tickets: {base:.0%} before training, {tuned:.0%} after.")
print(f"The adapter is in {ADAPTER}, and its answers are in {result['answers']}.")
