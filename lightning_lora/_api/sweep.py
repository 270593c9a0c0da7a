"""`lightning_lora.sweep`: the sweep command, from Python's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_lora._api.fit import named, run_in, settings_of, training
from lightning_lora._api.run import Run
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import exists
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora.commands._options import Name
from lightning_lora.commands._sweep.search import Sweep, stored_sweep
from lightning_lora.data import InstructionDataModule
from lightning_lora.module import LoRAModule


def sweep(
    base: object = None,
    train: object = None,
    *,
    out: Name,
    grid: Mapping[str, Sequence[object]] | None = None,
    trainer: Mapping[str, object] | None = None,
    resume: bool = False,
    model_class: type[LoRAModule] | None = None,
    data_class: type[InstructionDataModule] | None = None,
    **arguments: Any,
) -> Run:
    """Train with each of several settings, as `lightning-lora sweep` does, and return the best run.

    Args:
        grid: The values to try, as in {"lr": [5e-4, 1e-3], "rank": [8, 16]}. Default: five learning rates.
        resume: Take what is not given from the sweep in `out`. The same call goes on with it even without this.
        arguments: These, and the others, are as for `fit`.
    """
    arguments |= named(base, train)
    folder = RunFolder(out)
    if not exists(folder.sweep):
        folder.check_free(resuming=False, can_resume=False)
    stored = stored_sweep(folder) if resume else {}
    classes = {"model": model_class, "data": data_class}
    with quiet_libraries():
        settings = settings_of(folder, trainer, arguments, classes, stored.get("config", {}))
        with training(settings, folder):
            Sweep(settings, folder, grid or stored.get("grid")).run()
    return run_in(folder, settings)
