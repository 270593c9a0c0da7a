"""Every command against a hub on 127.0.0.1. The judge is the same command on the folders that were published."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers

from lightning_lora import LoRAModule, load_base
from lightning_lora._training.engine import engine_of
from lightning_lora.commands import generate, merge, verify
from lightning_lora.errors import UserError
from tests import tiny
from tests.exports import WEIGHTS, by_peft, cli, edit_json, load, logits, trained
from tests.hub import MEMBER, STRANGER

pytestmark = pytest.mark.slow

BASE, ADAPTER, STOCK, MERGED = "org/base", "org/adapter", "org/stock", "org/merged"
TRAINING = ("fit", "validate", "preview", "plan")
COMMANDS = (*TRAINING, "inspect", "generate", "merge", "verify")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A base in shards, our adapter with a template of its own, a stock adapter and a merged model."""
    root, made = tmp_path_factory.mktemp("published"), trained(steps=60, chat_template="plain")
    load(made.base).save_pretrained(root / "base", max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(root / "base")
    (root / "base" / ".gitattributes").write_text("*.safetensors filter=lfs\n")
    tiny.save_base(root / "other", seed=1, num_hidden_layers=1)
    (root / "other" / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    shutil.copytree(made.adapter, root / "adapter")
    by_peft(root / "stock", made.base)
    merge(made.adapter, root / "merged", shard_mb=0.2)
    for name in ("adapter", "stock"):
        shutil.copytree(root / name, root / f"local_{name}")
        edit_json(root / name / "adapter_config.json", base_model_name_or_path=BASE)
    tiny.write_chats(root / "chats.jsonl", 3)
    return SimpleNamespace(**{path.stem: path for path in root.iterdir()})


@pytest.fixture
def publish(hub, folders):
    def everything(*refs, access="public"):
        hub.publish(BASE, folders.base, "main", *refs, access=access)
        for name, folder in {ADAPTER: folders.adapter, STOCK: folders.stock, MERGED: folders.merged}.items():
            hub.publish(name, folder, *refs, access=access)

    return everything


@pytest.fixture
def run(folders, capsys, tmp_path_factory):
    """What a command comes to, in a form that compares. Those that take an export get ours, and the rest the base."""

    def command(name, *flags, model=None, revision=None, status=0):
        model, out = model or (BASE if name in (*TRAINING, "inspect") else ADAPTER), tmp_path_factory.mktemp("out")
        chats = ["--data.train", folders.chats, "--data.val", folders.chats, "--trainer.accelerator", "cpu"]
        args = ["--model.base", model, "--model.dtype", "float32", *chats] if name in TRAINING else [model]
        args += ["--model.revision" if name in TRAINING else "--revision", revision] * bool(revision)
        args += {
            "fit": ["--out", out, "--trainer.max_steps", 1, "--samples.count", 0],
            "generate": ["--prompt", "France?", "--max_new_tokens", 8],
            "merge": ["--out", out],
        }.get(name, ["--json"])
        printed = cli(capsys, name, *args, *flags, status=status)
        command.out = out
        return " ".join(printed.err.split()) if status else _outcome(name, printed.out, out)

    return command


def _outcome(name, printed, out):
    if name in ("fit", "merge"):
        files = (out / "adapter" if name == "fit" else out).iterdir()
        return {
            f.name: f.read_bytes() for f in files if f.suffix in (".safetensors", ".jinja") or f.stem == "tokenizer"
        }
    if name in ("generate", "preview"):
        return printed
    found = json.loads(printed)
    if name == "plan":
        return found["longest"], found["parts"] | {"runtime": None}
    if name == "verify":
        return found["passed"], [(check["name"], check["passed"]) for check in found["checks"]]
    return found | {"source": None}


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("lightning_lora.commands.report", lambda folder: None)  # it takes longer than the fit


@pytest.fixture(scope="module")
def _judged():
    return {}


@pytest.fixture
def expected(run, folders, _judged):
    def from_folder(name):
        if name not in _judged:
            _judged[name] = run(name, model=folders.base if name in (*TRAINING, "inspect") else folders.local_adapter)
        return _judged[name]

    return from_folder


@pytest.fixture
def outages(hub, monkeypatch):
    """Loop over it to be first without a hub, and then with HF_HUB_OFFLINE."""

    def each():
        hub.stop()
        yield "down"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield "offline"

    return each()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_gives_what_it_does_for_folders_online_and_then_offline(command, publish, run, expected, outages):
    publish()
    assert run(command) == expected(command)
    for _ in outages:
        assert run(command) == expected(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_what_cannot_be_had_is_explained(command, hub, publish, run, monkeypatch):
    assert "neither a folder nor a model on the hub" in run(command, status=2)
    publish()
    assert "has no revision 'v9'" in run(command, revision="v9", status=2)
    assert "has no revision 'ffff" in run(command, revision="f" * 40, status=2)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "correct HF_TOKEN" in run(command, status=2)
    hub.fail("", 503)
    assert re.search("the hub request failed.*503", run(command, status=2))
    hub.stop()
    assert "connection" in run(command, status=2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in run(command, status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_repository_opens_to_a_token_with_access(command, hub, publish, run, expected, monkeypatch):
    for access, message in {"gated": "is gated", "private": "If it is private"}.items():
        publish(access=access)
        for token in ("", STRANGER):
            monkeypatch.setenv("HF_TOKEN", token)
            assert message in run(command, status=2)
    hub.repositories[BASE].access = "gated" if command in ("fit", "preview", "merge", "verify") else "private"
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    assert run(command) == expected(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_branch_a_tag_and_a_commit_are_followed(command, hub, publish, run, expected, tmp_path):
    publish("team/next", "v1.0")
    name = BASE if command in (*TRAINING, "inspect") else ADAPTER
    commit = hub.repositories[name].refs["v1.0"]
    hub.publish(name, tmp_path)  # main is now empty
    for revision in ("team/next", "v1.0", commit):
        assert run(command, revision=revision) == expected(command)
    assert "has no " in run(command, status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_overload_and_a_cut_download_pass(command, hub, publish, run, expected):
    publish()
    faults = [hub.fail("/api/models", 429, times=2), hub.fail("HEAD .*config.json", 503, times=1)]
    faults += [hub.fail("GET .*config.json", "cut", times=1), hub.fail("GET .*config.json", 503, times=1)]
    if command not in ("preview", "plan"):
        faults += [hub.fail("GET /cdn/", 503, times=2)]
    if command not in ("preview", "plan", "inspect"):
        faults += [hub.fail("GET /cdn/", "cut", times=2)]
    assert run(command) == expected(command)
    assert not any(fault.times for fault in faults)


@pytest.mark.parametrize(
    ("command", "file", "answer"),
    [
        *((command, "chat_template.jinja", 503) for command in COMMANDS if command != "inspect"),
        *((command, "lightning_lora.json", 429) for command in ("generate", "merge", "verify")),
        ("inspect", "model.safetensors.index.json", 503),
        ("preview", "tokenizer.json", 404),
        ("verify", "probe.json", 503),
        ("generate", "generation_config.json", 503),
        ("validate", "generation_config.json", 503),
        ("validate", "model-00002", "cut"),
    ],
)
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(command, file, answer, hub, publish, run, expected):
    publish()
    fault = hub.fail(f"/{file}", answer)
    assert re.search(rf"{file}\S* of org/\w+ is not in the cache", run(command, status=2))
    fault.times = 0
    assert run(command) == expected(command)


def test_all_that_follows_a_fit_works_offline_and_on_its_commit(hub, folders, run, tmp_path, outages):
    shutil.copytree(folders.base, base := tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    commit = hub.publish(BASE, base)
    run("fit", "--model.lr", 0.05, "--data.tokenizer", folders.base)
    fitted = run.out
    hub.publish(BASE, folders.other)
    run("preview")  # the cache's main moves on too
    for outage in outages:
        merged = tmp_path / outage
        assert merge(fitted, merged)["revision"] == commit and (merged / "preprocessor_config.json").is_file()
        assert verify(fitted)["passed"] and verify(merged)["passed"]
        assert run("generate", model=fitted) == run("generate", model=merged)
    stock = peft.PeftModel.from_pretrained(load(folders.base), fitted / "adapter")
    torch.testing.assert_close(logits(load(merged)), logits(stock), atol=1e-4, rtol=1e-4)


def test_a_branch_that_moves_during_a_run_changes_nothing(hub, folders):
    commit = hub.publish(BASE, folders.base)
    module = LoRAModule(BASE, dtype="float32")
    module.summary()
    hub.publish(BASE, folders.other)
    assert module.tokenizer.chat_template == tiny.tokenizer().chat_template
    torch.testing.assert_close(logits(module.model), logits(load(folders.base)))
    assert (module.base_revision, module.model.name_or_path, module.tokenizer.name_or_path) == (commit, BASE, BASE)


@pytest.mark.parametrize("error_codes", [True, False])
@pytest.mark.parametrize("name", [STOCK, MERGED, BASE])
def test_stock_adapters_and_whole_models_work_by_id(name, error_codes, hub, folders, publish, run):
    publish()
    hub.error_codes = error_codes
    folder = {STOCK: folders.local_stock, MERGED: folders.merged, BASE: folders.base}[name]
    commands = ["generate", *["verify"] * (name == MERGED), *["merge"] * (name == STOCK)]
    judged = [run(command, model=folder) for command in commands]
    assert [run(command, model=name) for command in commands] == judged
    sizes = run("inspect", model=name)["parameters"]
    hub.stop()
    assert [run(command, model=name) for command in commands] == judged
    assert sizes == run("inspect", model=name)["parameters"] == run("inspect", model=folder)["parameters"]


@pytest.mark.parametrize("command", TRAINING)
def test_a_run_starts_from_an_adapter_on_the_hub(command, folders, publish, run, expected):
    publish()
    found = run(command, "--model.adapter", ADAPTER)
    assert found == run(command, "--model.adapter", folders.local_adapter) != expected(command)
    assert "org/none is neither a folder nor" in run(command, "--model.adapter", "org/none", status=2)


def test_what_is_no_usable_adapter_is_refused(hub, folders, publish, tmp_path):
    publish()
    with pytest.raises(UserError, match="org/merged is a whole model"):
        LoRAModule(BASE, adapter=MERGED)
    shutil.copytree(folders.stock, tmp_path / "pickled")
    (tmp_path / "pickled" / WEIGHTS).rename(tmp_path / "pickled" / "adapter_model.bin")
    hub.publish("org/pickled", tmp_path / "pickled")
    with pytest.raises(UserError, match=r"org/pickled has no adapter_model\.safetensors.*pickle"):
        generate("org/pickled", "Hi")


def test_a_teacher_comes_from_the_hub(hub, folders, publish, run, expected):
    publish()
    assert "org/teacher is neither a folder" in run("fit", "--model.teacher", "org/teacher", status=2)
    hub.publish("org/teacher", folders.other)
    judged = run("fit", "--model.teacher", folders.other)
    assert run("fit", "--model.teacher", "org/teacher") == judged != expected("fit")
    hub.stop()
    assert run("fit", "--model.teacher", "org/teacher") == judged


def test_a_pickle_needs_allow_pickle_and_is_never_sent_for_conversion(hub, folders, publish, run, expected, tmp_path):
    publish()
    shutil.copytree(folders.base, base := tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    torch.save(load(folders.base).state_dict(), base / "pytorch_model.bin")
    hub.publish(BASE, base)
    for command in ("fit", "validate", "generate", "verify"):
        assert "only as a pickle. If you trust it, set allow_pickle" in run(command, status=2)
    for command in ("inspect", "merge"):
        assert "pytorch_model.bin is a pickle" in run(command, status=2)
    assert not any("pytorch_model.bin" in request for request in hub.requests)
    assert run("validate", "--model.allow_pickle", "true") == expected("validate")
    assert run("verify", "--allow_pickle") == expected("verify")
    assert not any(re.search("^POST|discussions|commits|refs/pr", request) for request in hub.requests)


def test_a_lost_shard_is_named(hub, folders, run, tmp_path):
    shutil.copytree(folders.base, base := tmp_path / "base", ignore=shutil.ignore_patterns("model-00002*"))
    hub.publish(BASE, base)
    for command in ("validate", "inspect"):
        assert re.search("org/base is missing 1 of.*model-00002", run(command, status=2))


def test_only_the_weights_in_use_are_downloaded(hub, folders, run, tmp_path):
    shutil.copytree(folders.base, base := tmp_path / "base")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "custom.py"):
        (base / name).write_text("unused")
    hub.publish(BASE, base)
    run("plan")
    run("preview")
    assert not hub.large_bytes_sent
    run("validate")
    assert not any(re.search("pytorch_model|consolidated|custom", request) for request in hub.requests)


def test_a_cache_that_transformers_filled_serves_and_says_what_it_cannot_know(publish, run, expected, outages, caplog):
    publish()
    transformers.AutoModelForCausalLM.from_pretrained(BASE)
    transformers.AutoTokenizer.from_pretrained(BASE)
    for file in ("adapter_config.json", WEIGHTS):  # as PEFT does
        huggingface_hub.hf_hub_download(ADAPTER, file)
    for _ in outages:
        assert run("validate") == expected("validate") and run("inspect") == expected("inspect")
        assert run("generate")
    assert caplog.text.count("does not say whether org/adapter has lightning_lora.json") == 1


@pytest.mark.parametrize("left_out", [None, "chat_template.jinja"])
def test_a_whole_download_serves_offline_and_a_partial_one_does_not(left_out, publish, run, expected, outages):
    publish()
    huggingface_hub.snapshot_download(BASE, ignore_patterns=left_out)
    for _ in outages:
        if left_out:
            assert f"the cached copy of org/base lacks {left_out}" in run("validate", status=2)
        else:
            assert run("validate") == expected("validate") and run("generate", model=BASE)


def test_a_model_object_is_told_that_an_outage_may_cost_it_its_tokenizer(hub, publish, caplog):
    publish()
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    hub.stop()
    assert not LoRAModule(model).has_tokenizer
    assert "left without a tokenizer: The hub cannot be reached" in caplog.text


def test_a_models_own_code_comes_from_its_commit(hub, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = (
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'hub_test'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n    version = {}\n"
    )
    for version, ref in ((1, "v1"), (2, "main")):
        shutil.copytree(folders.base, base := tmp_path / ref)
        (base / "own.py").write_text(code.format(version))
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        edit_json(base / "config.json", model_type="hub_test", auto_map=classes)
        hub.publish(BASE, base, ref)
    with pytest.raises(UserError, match="org/base needs to run code of its own"):
        load_base(BASE, revision="v1")
    module = LoRAModule(BASE, revision="v1", trust_remote_code=True)
    assert module.model.version == engine_of(module).builder.base.skeleton.version == 1


def test_the_hub_runs_by_hand(folders):
    command = [sys.executable, "-m", "tests.hub", "--port", "0", f"{ADAPTER}={folders.adapter}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        try:
            commit, endpoint = process.stdout.readline().split()[1], process.stdout.readline().strip().split("=")[1]
            url = huggingface_hub.hf_hub_url(ADAPTER, WEIGHTS, endpoint=endpoint)
            found = huggingface_hub.get_hf_file_metadata(url, token=False)
        finally:
            process.terminate()
    assert (found.commit_hash, found.size) == (commit, (folders.adapter / WEIGHTS).stat().st_size)


def test_the_card_names_the_licence_of_a_base_on_the_hub(hub, folders, tmp_path):
    base = shutil.copytree(folders.base, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: tide-1.0\nlicense_link: LICENSE\n---\n")
    hub.publish(BASE, base)
    LoRAModule(BASE).save_adapter(tmp_path / "adapter")
    merge(tmp_path / "adapter", tmp_path / "merged")
    for name in ("adapter", "merged"):
        card = huggingface_hub.ModelCard.load(tmp_path / name / "README.md")
        assert (card.data.license, card.data.license_link) == (
            "other",
            f"https://huggingface.co/{BASE}/blob/main/LICENSE",
        )
        assert "| Licence of the base | tide-1.0 |" in card.text
