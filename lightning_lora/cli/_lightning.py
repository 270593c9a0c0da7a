"""The LightningCLI behind every command that takes `--model.*` and `--data.*`."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_lora.callbacks import (
    AdapterExport,
    GracefulCheckpoint,
    LossScaling,
    PhaseProfiler,
    SampleGenerations,
    WarmupCosine,
)
from lightning_lora.cli._parser import ShortErrors
from lightning_lora.cli._process import quiet_libraries
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

_TRAINER_DEFAULTS = {"gradient_clip_val": 1.0, "log_every_n_steps": 1, "enable_model_summary": False}


class _Parser(ShortErrors, LightningArgumentParser):
    pass


class Command(LightningCLI):
    """Parses, and builds nothing until asked. All these commands take the same keys, so one config serves them all."""

    def __init__(self, name: str, args: list[str], description: str, **own_flags: dict[str, Any]) -> None:
        """`own_flags` are arguments of `add_argument`, for flags that only this command has."""
        quiet_libraries()
        self._args, self._own_flags = args, own_flags
        super().__init__(
            LoRAModule,
            InstructionDataModule,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=_Parser,
            parser_kwargs={"prog": f"lightning-lora {name}", "description": description, "allow_abbrev": False},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="The run's folder, which fit needs.")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to start from. It overrides no flag.")
        for flag, options in self._own_flags.items():
            parser.add_argument(f"--{flag}", **options)
        parser.add_class_arguments(WarmupCosine, "schedule", instantiate=False)
        parser.add_class_arguments(LossScaling, "loss_scaling", instantiate=False)
        for kind, key, folder, skip in (
            (PhaseProfiler, "profile", "profile", {"clock"}),
            (AdapterExport, "export", "adapter", {"model_attr"}),
            (GracefulCheckpoint, "checkpoint", None, {"resume_hint"}),
            (SampleGenerations, "samples", None, set()),
        ):
            parser.add_class_arguments(kind, key, instantiate=False, skip={"dirpath", *skip})
            if folder:
                parser.add_argument(f"--{key}.dirpath", type=str | None, help=f"Default: {folder} in the run's folder.")
        parser.set_defaults({"profile.report_interval": 0, "samples.each_validation": False})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._args)

    def instantiate_classes(self) -> None:
        """LightningCLI calls this from its constructor."""

    def build(self) -> None:
        """Make the module and the data module. Neither loads anything yet."""
        self.model = LoRAModule(**self.section("model"))
        self.datamodule = InstructionDataModule(**self.section("data"))

    def section(self, key: str) -> dict[str, Any]:
        return {name: value for name, value in self.config[key].as_dict().items() if not name.startswith("__")}

    def trainer_options(self) -> dict[str, Any]:
        """With `callbacks` and `logger` as lists."""
        instantiate = getattr(self.parser, "instantiate", None) or self.parser.instantiate_classes
        options = vars(instantiate(self.config, instantiate_groups=False)["trainer"])
        options = {name: value for name, value in options.items() if not name.startswith("__")}
        for key in ("callbacks", "logger"):
            given = options[key]
            options[key] = given if isinstance(given, list) else [] if given in (None, True, False) else [given]
        return options


def make_trainer(options: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**options)
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from error
