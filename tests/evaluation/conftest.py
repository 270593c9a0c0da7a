import json

import pytest

import lightning_lora

TEAMS = {"card": "card_lost", "cash": "card", "post": "delivery", "mail": 'é "x"'}
QUIET = {"samples": {"count": 0}, "dtype": "float32", "lr": 0.01}


def labelled(numbers):
    return [{"prompt": f"{n} {word}", "completion": label} for n in numbers for word, label in TEAMS.items()]


def extracted(numbers):
    def answer(n):
        fields = {"team": ("billing", "post")[n % 2]} | ({"note": f"n{n}"} if n % 3 == 0 else {})
        return json.dumps(fields | {"urgent": n % 4 == 0})

    return [{"prompt": f"Ticket {n}", "completion": answer(n)} for n in numbers]


@pytest.fixture(scope="session")
def label_run(base_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("labels") / "run"
    options = {"trainer": {"max_steps": 30}, "val_fraction": 0.25, "samples": {"count": 1}}
    return lightning_lora.fit(base_folder, labelled(range(16)), out=out, **QUIET | options).path


@pytest.fixture(scope="session")
def json_run(base_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("json") / "run"
    return lightning_lora.fit(base_folder, extracted(range(40)), out=out, trainer={"max_steps": 30}, **QUIET).path
