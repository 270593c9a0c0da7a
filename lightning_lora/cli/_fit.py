"""`lightning-lora fit`, `validate` and `test`."""

import json

from lightning import Callback, LightningModule, Trainer

from lightning_lora._display.console import say
from lightning_lora._models.structure import has_fused_experts
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import exists
from lightning_lora._system.heap import keep_few_kernels, keep_freed_memory, return_freed_memory
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora._training.engine import engine_of
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._given import Given
from lightning_lora.cli._process import ignoring_closed_output
from lightning_lora.commands._fit import fit_and_report, measure
from lightning_lora.data._readers.entries import with_absolute_paths
from lightning_lora.errors import UserError


def run_fit(given: Given) -> None:
    with ignoring_closed_output(), quiet_libraries():
        cli = _parse_fit(given)
        if not cli.config.out:
            raise UserError("fit needs --out, a folder for the adapter and the run's records.")
        fit_and_report(cli.settings(), RunFolder(cli.config.out), resume=cli.config.resume, extra=[TuneAllocator()])


def run_validate(given: Given) -> None:
    _run_measuring("validate", given)


def run_test(given: Given) -> None:
    _run_measuring("test", given)


def _run_measuring(command: str, given: Given) -> None:
    with quiet_libraries():
        cli = RunCLI(command, given)
        metrics = measure(command, cli.settings())
    if metrics and cli.config.json:
        print(json.dumps(metrics))
    elif metrics:
        width = max(16, *(len(name) + 2 for name in metrics))
        for name, value in metrics.items():
            is_accuracy = name.split("/")[1:2] == ["accuracy"]
            say(f"{name:<{width}}{value:.4f}" + ("  (token accuracy)" if is_accuracy else ""))


def _parse_fit(typed: Given) -> RunCLI:
    """With --resume, the run's own config.yaml comes first, and the other flags override it."""
    out = typed.values.get("out")
    resumes = "--resume" in typed.args or str(typed.values.get("resume")).lower() in ("true", "yes", "on")
    if out and resumes and exists(RunFolder(out).config):
        saved = Given.read(["--config", str(RunFolder(out).config)])
        cli = RunCLI("fit", saved + typed)
        _drop_repeated_items(cli, saved, typed)
    elif out and resumes and not (typed.class_paths or any(key.startswith("model.") for key in typed.values)):
        raise UserError(f"{out} holds no run to resume. Check --out, or add the run's flags to start it.")
    else:
        cli = RunCLI("fit", typed)
    for key in ("trainer.callbacks", "trainer.logger"):
        if isinstance(items := cli.config[key], list):
            cli.config[key] = [item for index, item in enumerate(items) if item not in items[:index]]
    return cli


def _drop_repeated_items(cli: RunCLI, saved: Given, typed: Given) -> None:
    """A repeated command line must not append its `--key+` items again."""
    flags = [arg.partition("=")[0] for arg in typed.args if arg.startswith("--")]
    for key in {flag[2:-1] for flag in flags if flag.endswith("+")}:
        before = cli.parse(Given(saved.args, cli.given.class_paths))[key]
        now = with_absolute_paths(cli.config[key])
        if isinstance(before, list) and isinstance(now, list):
            added = now[len(before) :]
            if added and before[-len(added) :] == added:
                cli.config[key] = now[: len(before)]


class TuneAllocator(Callback):
    """Save memory while the weights load, and then time."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            return_freed_memory()
            if has_fused_experts(engine_of(pl_module).builder.base.skeleton):
                keep_few_kernels()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine_of(pl_module).tight_pass_tokens() is None:
            keep_freed_memory()
        else:
            return_freed_memory(above=2**25)  # where glibc's own threshold ends up

    on_sanity_check_start = on_train_start
