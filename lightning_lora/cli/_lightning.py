"""The LightningCLI behind every command that takes `--model.*` and `--data.*`."""

import json
import re
from contextlib import chdir
from pathlib import Path
from typing import Any, NoReturn, cast

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_lora._system.files import is_url, local_copy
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
from lightning_lora.cli._verbatim import KEYS, Verbatim
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

_PARSER_TALK = re.compile(r"[ -]*(Does not validate|Subtypes:|Errors:|Expected a|Given value)")
_SECTIONS = ("model", "data", "trainer", "schedule", "loss_scaling", "profile", "export", "checkpoint", "samples")
_TRAINER_DEFAULTS = {"gradient_clip_val": 1.0, "log_every_n_steps": 1, "enable_model_summary": False}


class _Parser(ShortErrors, LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.verbatim = Verbatim()
        super().__init__(*args, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """jsonargparse would read the file in the locale's encoding."""
        file = Path(path)
        if not file.is_file():  # a pipe
            return super().parse_path(path, *args, **kwargs)
        try:
            content = file.read_bytes()
            text = content.decode(json.detect_encoding(content))  # the UTF forms, which YAML shares with JSON
        except UnicodeError as error:
            raise UserError(f"The config {file} must be UTF-8 or UTF-16: {error}.") from error
        with chdir(file.parent):  # where the configs that it names are
            config = self.parse_string(self.verbatim.in_yaml(text), file.name, *args, **kwargs)
        for section in _SECTIONS:
            if section in config and config[section] is None:  # a heading with nothing under it
                del config[section]
        return config

    def dump(self, *args: Any, **kwargs: Any) -> str:
        return self.verbatim.quoted_in(super().dump(*args, **kwargs))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(self.verbatim.quoted_in(message), ex)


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
        self._verbatim = cast(_Parser, parser).verbatim
        self.config = parser.parse_args(self._verbatim.in_arguments(_with_local_configs(self._args)))
        for key in KEYS:
            self.config[key] = self._verbatim.reveal(self.config[key])

    def dump(self, config: Namespace) -> str:
        """As YAML that parses to the same config."""
        config = config.clone()
        for key in KEYS:
            config[key] = self._verbatim.hide(key, config[key])
        try:
            return self.parser.dump(config, skip_unset=False)
        except TypeError:  # its name before jsonargparse 4.49
            return self.parser.dump(config, skip_none=False)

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
        try:
            options = vars(instantiate(self.config, instantiate_groups=False)["trainer"])
        except (ImportError, ValueError) as error:  # as for a logger whose package is not installed
            # The parser lists every type that the value is not, of which only the class's own refusal is of use.
            reasons = [line.strip(" -") for line in str(error).splitlines() if not _PARSER_TALK.match(line)]
            reason = " ".join(reasons) or error
            raise UserError(f"Cannot make the Trainer's logger, callbacks or plugins: {reason}") from error
        options = {name: value for name, value in options.items() if not name.startswith("__")}
        for key in ("callbacks", "logger"):
            given = options[key]
            options[key] = given if isinstance(given, list) else [] if given in (None, True, False) else [given]
        return options


def _with_local_configs(args: list[str]) -> list[str]:
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    pairs = zip(["", *args], args, strict=False)
    return [str(local_copy(arg)) if flag in ("--config", "-c") and is_url(arg) else arg for flag, arg in pairs]
