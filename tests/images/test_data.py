"""Every form of a row with an image gives the same example, and every kind of photo the picture that people see."""

import base64
import io
import json
import re
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from PIL import Image, ImageChops

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._chat import photos
from lightning_lora._chat.photos import PhotoReader
from lightning_lora.commands import preview
from lightning_lora.data._module import prepare_for
from lightning_lora.errors import UserError
from tests.images import models

QUESTION, ANSWER = "What is it?", "a leek"
PAIR = {"prompt": QUESTION, "completion": ANSWER}
PHOTO = models.photo(0)


def png(image=PHOTO):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(*parts, question=QUESTION):
    content = [*parts, {"type": "text", "text": question}] if parts else question
    return [{"role": "user", "content": content}, {"role": "assistant", "content": ANSWER}]


def write(folder, *rows):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    PHOTO.save(folder / "pictures/a.png")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


@pytest.fixture
def read(vision_base):
    """Each example's text, and the pixels of its images."""

    def examples(data, **options):
        shown = preview(vision_base(), data, val_fraction=0, **options)
        return [
            (
                "".join(text for text, _ in shown.segments(example)),
                [PhotoReader().read(image.path).open().tobytes() for image in example.images],
            )
            for example in shown
        ]

    return examples


def expected(question=QUESTION):
    text = f"<|user|>\n[image: 40 x 24 pixels, 4 tokens]{question}<|end|><|assistant|>\n{ANSWER}<|end|>"
    return [(text, [PHOTO.tobytes()])]


DATA_URL = "data:image/png;base64," + base64.b64encode(png()).decode()
FORMS = {
    "TRL": {"messages": chat({"type": "image", "text": None}), "images": ["pictures/a.png"]},
    "TRL, with no parts": {"messages": chat(), "image": "pictures/a.png"},
    "transformers": {"messages": chat({"type": "image", "path": "pictures/a.png"})},
    "LlamaFactory": {"messages": chat(question=f"<image>{QUESTION}"), "images": ["pictures/a.png"]},
    "LLaVA": {
        "image": "pictures\\a.png",
        "conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": ANSWER}],
    },
    "OpenAI": {"messages": chat({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "low"}})},
    "Anthropic": {"messages": chat({"type": "image", "source": {"type": "base64", "data": DATA_URL.split(",")[1]}})},
    "The Cauldron": {"images": ["pictures/a.png"], "texts": [{"user": QUESTION, "assistant": ANSWER}]},
    "a pair": PAIR | {"image_path": "pictures/a.png"},
    "a list in a cell": PAIR | {"images": '["pictures/a.png"]'},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_row(name, read, tmp_path):
    assert read(write(tmp_path, FORMS[name])) == expected()


def test_images_inside_tables_and_in_memory(read, tmp_path):
    table = datasets.Dataset.from_list([PAIR | {"image": {"bytes": png(), "path": "gone.png"}}])
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "rows.parquet")
    rows = [PAIR | {"image": PHOTO}]
    for data in (table, table.to_iterable_dataset(), tmp_path / "rows.parquet", rows, iter(rows)):
        assert read(data) == expected()
    other = models.photo(3)
    assert read([PAIR | {"image": other}])[0][1] == [other.tobytes()]


def test_an_image_with_only_its_label(read, tmp_path):
    (tmp_path / "classes" / ANSWER).mkdir(parents=True)
    PHOTO.save(tmp_path / "classes" / ANSWER / "a.PNG")
    (tmp_path / "classes" / ANSWER / "._a.PNG").write_bytes(b"macOS")
    write(tmp_path / "table").unlink()
    (tmp_path / "table/metadata.csv").write_text(f"file_name,product\npictures/a.png,{ANSWER}\n")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["other", ANSWER]))
    table = datasets.Dataset.from_list([{"image": {"bytes": png()}, "label": 1}], features)
    table.to_parquet(tmp_path / "rows.parquet")
    for data in (tmp_path / "classes", tmp_path / "table", table, tmp_path / "rows.parquet"):
        assert read(data) == expected("")


def test_named_columns_say_whether_images_are_read(read, tmp_path):
    file = write(tmp_path, {"q": QUESTION, "a": ANSWER, "photo": "pictures/a.png"})
    columns = {"prompt": "q", "response": "a"}
    assert read(file, columns=columns | {"images": "photo"}) == expected()
    assert read(file, columns={"images": "photo", "response": "a"}) == expected("")
    assert read(file, columns=columns | {"images": None})[0][1] == []
    with pytest.raises(UserError, match='"photo" holds an image, which would not be read'):
        read(file, columns=columns, on_bad_row="skip")


def test_the_cache_follows_the_images_and_their_folder(read, tmp_path):
    first, second = (write(tmp_path / name, PAIR | {"image": "pictures/b.png"}, FORMS["a pair"]) for name in "xy")
    assert len(read(first, on_bad_row="skip")) == 1
    for file, seed in ((first, 3), (second, 6), (first, 9)):
        models.photo(seed).save(file.parent / "pictures/b.png")
        assert read(file, on_bad_row="skip")[0][1] == [models.photo(seed).tobytes()]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"image": "pictures/none.png"}, "there is no image file"),
        (PAIR | {"image": "cut.jpg"}, "cannot be read"),
        (PAIR | {"image": "page.png"}, "is none of JPEG"),
        (PAIR | {"image": "film.gif"}, "several frames"),
        (PAIR | {"image": "huge.png"}, "limit of 80,000,000 pixels"),
        ({"messages": chat(question="<image><image>"), "images": ["pictures/a.png"]}, "1 image, but its text has 2"),
        ({"messages": chat(question="<image>Hi"), "images": []}, "0 images, but its text has 1"),
        ({"messages": chat({"type": "image"})}, "0 images, but its text has 1"),
        ({"messages": chat({"type": "image"}, question="<image>"), "image": "pictures/a.png"}, "where no image is"),
        ({"messages": chat(question="<image>\nHi"), "image": None}, "0 images, but its text has 1"),
        (PAIR | {"audio": "a.wav"}, "would never see"),
    ],
)
def test_a_bad_row_is_found_before_training(row, cause, read, tmp_path):
    PHOTO.resize((400, 400)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:3000])
    (tmp_path / "page.png").write_text("<!doctype html>")
    PHOTO.save(tmp_path / "film.gif", save_all=True, append_images=[models.photo(3)])
    if "huge" in str(row):
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    file = write(tmp_path, FORMS["a pair"], row)
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        read(file)
    assert read(file, on_bad_row="skip") == expected()


def test_a_url_is_fetched_only_if_allowed(read, tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    file = write(tmp_path, PAIR | {"image": f"http://127.0.0.1:{server.server_port}/pictures/a.png"})
    with pytest.raises(UserError, match=photos.FETCH_VARIABLE):
        read(file, on_bad_row="skip")
    monkeypatch.setenv(photos.FETCH_VARIABLE, "1")
    assert read(file) == expected()
    server.shutdown()
    server.server_close()


def test_max_length_never_cuts_an_image(vision_base, tmp_path):
    turns = [*chat({"type": "image"}), *chat({"type": "image"})]
    file = write(tmp_path, {"messages": turns, "images": ["pictures/a.png"] * 2})
    [whole] = preview(vision_base(), file, val_fraction=0)
    places = np.flatnonzero(np.array(whole.input_ids) == 260)
    for length, kept in ((places[5], places[4]), (places[7] + 1, places[7] + 1)):
        [cut] = preview(vision_base(), file, val_fraction=0, max_length=int(length))
        assert cut.input_ids == whole.input_ids[:kept] and 4 * len(cut.images) == cut.input_ids.count(260)


def test_image_size_bounds_the_tokens(vision_base, tmp_path):
    file = write(tmp_path, FORMS["a pair"])

    def tokens(name, size):
        return preview(vision_base(name), file, image_size=size)[0].images[0].tokens

    assert [tokens("idefics3", size) for size in (None, 32)] == [4, 20]
    assert [tokens("qwen3_vl", size) for size in (None, 16)] == [15, 2]
    with pytest.raises(UserError, match="16 or a multiple"):
        tokens("idefics3", 20)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def with_clear_half(image):
    clear = image.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 24, 32))
    return clear, {}


@pytest.mark.parametrize(
    ("name", "store"),
    [
        *((f"turned.{suffix}", turned) for suffix in ("jpg", "png", "webp", "tiff")),
        ("clear.png", with_clear_half),
        ("clear.webp", with_clear_half),
        ("print.jpg", lambda image: (image.convert("CMYK"), {})),
        ("grey.png", lambda image: (image.convert("L"), {})),
        ("deep.png", lambda image: (Image.fromarray(np.array(image.convert("L"), np.uint16) * 257), {})),
        ("palette.gif", lambda image: (image.quantize(), {})),
    ],
)
def test_a_photo_is_read_as_people_see_it(name, store, tmp_path):
    seen = Image.new("RGB", (48, 32), "white")
    seen.paste((90, 90, 90), (24, 0, 48, 16))
    image, options = store(seen)
    image.save(tmp_path / name, **options)
    photo = PhotoReader(tmp_path).read(name)
    assert (photo.width, photo.height) == seen.size
    assert np.mean(ImageChops.difference(photo.open(), seen)) < 2


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"text": "A document.", "images": []}, None),
        ({"text": "A document.", "image_url": "https://example.com/1"}, None),
        ({"text": "A document.", "image": "a.png"}, {"text": "text", "images": None}),
        ({"prompt": "What is SVG's <image> tag?", "completion": "A picture.", "images": []}, None),
        (PAIR | {"image": "a.png"}, {"images": None}),
    ],
)
def test_text_stays_text_for_a_model_that_sees(row, columns, vision_base):
    assert "images" not in preview(vision_base("gemma3"), [row], columns=columns).description


def test_an_image_is_never_left_unread_by_mistake(read, tmp_path):
    with pytest.raises(UserError, match='"scan" holds an image'):
        read([{"q": QUESTION, "a": ANSWER, "scan": "1.png"}], columns={"prompt": "q", "response": "a"})
    PHOTO.save(tmp_path / "1.png")
    (tmp_path / "1.txt").write_text(ANSWER)
    with pytest.raises(UserError, match="give a metadata"):
        read(tmp_path)


def test_all_questions_about_a_photo_stay_on_one_side_of_the_split(vision_base):
    rows = [PAIR | {"prompt": question, "image": models.photo(seed)} for seed in range(20) for question in "abc"]
    corpus = prepare_for(InstructionDataModule(rows), LoRAModule(vision_base()))
    train, val = ({part.rows(at)[0].photos[0] for at in range(len(part))} for part in (corpus.train, corpus.val))
    assert val and not train & val


@pytest.mark.parametrize("own", [None, "{% for m in messages %}{{ '>' + m.content }}<|end|>{% endfor %}"])
def test_a_template_that_only_the_processor_has(own, vision_base, tmp_path):
    base = shutil.copytree(vision_base(), tmp_path / "base")
    template = base / "chat_template.jinja"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink() if own is None else template.write_text(own)
    file = write(tmp_path, FORMS["a pair"])
    assert preview(base, file)[0].input_ids == preview(vision_base(), file)[0].input_ids


def test_preview_shows_each_image_with_its_own_size(vision_base):
    turns = [*chat({"type": "image", "image": models.photo(2)}), *chat({"type": "image", "image": PHOTO})]
    shown = preview(vision_base("qwen3_vl"), [{"messages": turns}])
    text = "".join(text for text, _ in shown.segments(shown[0]))
    assert re.findall(r"\[image: (.*?)\]", text) == ["16 x 16 pixels, 4 tokens", "40 x 24 pixels, 15 tokens"]
