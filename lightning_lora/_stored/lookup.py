"""Finding an export's records: its own, and the RunRecord that stays with its owner."""

import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from lightning_lora._stored.adapter_record import RECORD_FILE, AdapterRecord, WeightsDigest
from lightning_lora._stored.checkpoint import open_checkpoint
from lightning_lora._stored.migrate import migrate
from lightning_lora._stored.parsing import parse
from lightning_lora._stored.run_record import RUN_FILE, RowSettings, RunRecord
from lightning_lora._system.cache import cache_root, make_cache_folder
from lightning_lora._system.files import AnyPath, exists, read_json, write_json
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_RUNS = "runs"  # in the cache, for exports that are in no run's folder


def read_record(folder: AnyPath) -> AdapterRecord:
    return parse(AdapterRecord, _migrated(folder), folder / RECORD_FILE)


def find_run(folder: Path, run_folder: AnyPath | None) -> RunRecord | None:
    """`run_folder` may hold the export in `folder`. It is None for the hub, which must not name the user's files."""
    stored = _migrated(folder)
    if run_folder is not None and stored.get("own_run"):
        return _completed(parse(RunRecord, stored["own_run"], folder / RECORD_FILE), run_folder)
    if not re.fullmatch("[0-9a-f]{32}", run_id := stored.get("run") or ""):
        return None
    if run_folder is not None and (run := _read_run(run_folder / RUN_FILE, run_id)):
        return _completed(run, run_folder)
    return _read_run(cache_root() / _RUNS / f"{run_id}.json", run_id)


def write_run(run: RunRecord, file: AnyPath) -> None:
    write_json(file, {"id": run.id} | asdict(run))


def remember_run(run: RunRecord | None) -> str | None:
    """Keep it in the cache, and return its id. Where that fails, `evaluate` has to be given rows."""
    if run is None:
        return None
    with suppress(OSError):
        if not (file := make_cache_folder(_RUNS) / f"{run.id}.json").exists():
            write_run(run, file)
    return run.id


def weights_in_checkpoint(run_folder: AnyPath, base: str | None) -> WeightsDigest | None:
    """For an adapter that does not identify its `base`. The checkpoint of its run may."""
    with suppress(UserError):
        entry = open_checkpoint(run_folder / "checkpoints" / "last.ckpt")[1]["lightning_lora"]
        if entry["base"] == base and entry["base_weights"]:
            return parse(WeightsDigest, entry["base_weights"], run_folder)
    return None


def _migrated(folder: AnyPath) -> Json:
    file = folder / RECORD_FILE
    return migrate("adapter", read_json(file), file) if exists(file) else {}


def _read_run(file: AnyPath, run_id: str) -> RunRecord | None:
    try:
        stored = read_json(file) if exists(file) else {}
    except PermissionError:  # another user's cache
        return None
    return parse(RunRecord, migrate("run", stored, file), file) if stored.get("id") == run_id else None


def _completed(run: RunRecord, run_folder: AnyPath) -> RunRecord:
    """config.yaml says what the record does not, and where files are that have moved."""
    config = run_folder / "config.yaml"
    if not (exists(config) and exists(run_folder / "summary.json")):
        return run
    try:
        settings = yaml.safe_load(config.read_bytes())
        data, model = (dict(settings[name].get("init_args", settings[name])) for name in ("data", "model"))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{config} is not as fit wrote it ({type(error).__name__}).") from error
    rows = run.rows or parse(RowSettings, data, config)
    for split in ("train", "val", "test"):
        if isinstance(path := getattr(rows, split), str) and not Path(path).exists() and data.get(split):
            rows = replace(rows, **{split: data[split]})
    return replace(run, rows=rows, earlier_adapter=model.get("adapter") or run.earlier_adapter)
