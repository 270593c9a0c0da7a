"""examples/images.py, with a whole stock processor around a tiny model."""

import sys

import peft
import transformers

from examples import images
from tests import tiny
from tests.images import models

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def test_it_trains_on_the_answers_and_stock_peft_loads_the_result(tmp_path, monkeypatch, capsys):
    resizing = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(resizing, tiny.tokenizer(), image_seq_len=4, chat_template=TEMPLATE)
    model = models.model("idefics3")
    model.config.image_token_id = processor.image_token_id
    for part in (model, processor):
        part.save_pretrained(tmp_path / "base")
    for split in ("train", "test"):
        (folder := tmp_path / split).mkdir()
        (folder / "metadata.csv").write_text("file_name,product\n0.png,leek\n1.png,satsumas\n")
        for number in range(2):
            models.photo(number).save(folder / f"{number}.png")

    batch = images.collate(processor, images.read_photos(tmp_path / "train"))
    has_loss = (batch["labels"] != -100) & batch["attention_mask"].bool()
    assert processor.decode(batch["labels"][has_loss]) == "leek<|end|>satsumas<|end|>"

    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), f"--base={tmp_path / 'base'}", f"--out={tmp_path / 'run'}"])
    images.main()
    assert "Tuned: " in capsys.readouterr().out
    batch["labels"][~has_loss] = -100
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    before = base(**batch).loss
    assert peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")(**batch).loss < before
