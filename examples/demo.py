"""QLoRA on SmolLM2-135M-Instruct: learn to route support tickets, and print an answer before and after.

The rows in data/tickets.jsonl are model-written.
"""

import logging
import warnings
from pathlib import Path

from lightning import Trainer, seed_everything

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, WarmupCosine

MESSAGE = "My order should have come yesterday and the party is tonight!"
ADAPTER = "runs/demo/adapter"

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning.pytorch")
seed_everything(0, verbose=False)

module = LoRAModule("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="nf4", lr=1e-3)
data = InstructionDataModule(Path(__file__).parent / "data" / "tickets.jsonl", val_fraction=0.1)
before = module.generate(MESSAGE, max_new_tokens=24)

callbacks = [WarmupCosine(), AdapterExport(ADAPTER)]
trainer = Trainer(max_epochs=5, callbacks=callbacks, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(module, data)

print(f"\nMessage: {MESSAGE}\nBefore:  {before}\nAfter:   {module.generate(MESSAGE, max_new_tokens=24)}")
print(f"The adapter is in {ADAPTER}.")
