"""A tiny model through every command, with whichever lightning-lora is installed: `python tests/journey.py`.

It needs no pytest, so that it runs on the lowest versions of the dependencies and on any system.
"""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import tiny
from lightning import Callback

from lightning_lora.cli import main


class Interrupt(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            signal.raise_signal(signal.SIGINT)


def status(*args):
    print("lightning-lora", *args, flush=True)
    try:
        main(list(args))
    except SystemExit as stop:
        return stop.code
    return 0


def journey():
    tiny.save_base(Path("base"))
    tiny.write_chats(Path("chats.jsonl"), 40)
    flags = ["--model.base", "base", "--model.quantize", "nf4", "--model.lr", "1e-2", "--data.train", "chats.jsonl"]
    flags += ["--trainer.accelerator", "cpu", "--trainer.callbacks+=__main__.Interrupt", "--out", "my run"]
    assert status("fit", *flags) == 128 + signal.SIGINT
    assert status("fit", "--out", "my run", "--resume") == 0
    summary = json.loads(Path("my run/summary.json").read_text())
    assert summary["finished"] and summary["val_loss"] < summary["val_loss_before"]
    assert Path("my run/report.html").exists()
    assert status("generate", "my run", "--prompt", "Count to 3.", "--max_new_tokens", "4") == 0
    assert status("evaluate", "my run", "--max_new_tokens", "4") == 0
    assert status("merge", "my run", "--out", "merged") == 0
    assert status("export", "my run/checkpoints/last.ckpt", "--out", "exported") == 0
    assert status("export", "my run", "--format", "gguf", "--out", "gguf") == 0
    assert [status("verify", folder) for folder in ("my run", "merged", "exported")] == [0, 0, 0]

    rows = [{"prompt": f"Ticket {n}", "completion": json.dumps({"urgent": n % 2 == 0})} for n in range(20)]
    Path("tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model.base", "base", "--data.train", "tickets.jsonl", "--trainer.max_steps", "5", "--out", "best"]
    assert status("sweep", *flags, "--grid", "lr=1e-3,1e-2", "--trainer.accelerator", "cpu") == 0
    assert status("generate", "best", "--prompt", "Ticket 99", "--constrain") == 0
    assert status("audit", "best", "--top", "2") == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["LIGHTNING_LORA_CACHE"] = str(Path(folder, "cache"))
        os.chdir(folder)
        try:
            journey()
        finally:
            os.chdir(Path(folder).parent)
    print(f"All commands passed on {sys.platform}.")
