"""A file is learned as what it is, and one that can be read in two ways is refused with the flags for each."""

import io
import json
import re
import zipfile

import openpyxl
import pytest

from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import prepare_for
from lightning_lora.errors import UserError
from tests.data.samples import examples, learned, pairs, prepared, turns, write_jsonl


class Model:
    max_positions = 8192


def answers(data, tokenizer):
    return [stretches[-1].removesuffix("<|im_end|>") for stretches in learned(data, tokenizer)]


@pytest.mark.parametrize("column", ["category", "Label", "intent"])
@pytest.mark.parametrize("labels", [["card", "loan"], [0, 1], [True, False]])
def test_text_beside_labels_is_a_labelling_task(column, labels, tokenizer):
    rows = [{"text": f"Text {index}", column: labels[index % 2]} for index in range(4)]
    assert answers(prepared(rows, tokenizer), tokenizer) == [str(label).lower() for label in labels] * 2


@pytest.mark.parametrize(
    "extra",
    [
        lambda index: {"team": "ab"[index % 2]},
        lambda index: {"labels": ["ab"[index % 2]]},
        lambda index: {"category": "news"},
        lambda index: {"category": "ab"[index % 2], "text": "Long. " * 1000},
        lambda index: {"category": "ab"[index % 2], "intent": "cd"[index % 2]},
    ],
)
def test_a_column_that_may_hold_labels_is_refused_with_both_readings(extra, tokenizer):
    rows = [{"text": f"Text {index}"} | extra(index) for index in range(6)]
    with pytest.raises(UserError, match=r'"prompt": "text", "response": .*"text": "text"'):
        prepared(rows, tokenizer, on_bad_row="skip")
    assert prepared(rows, tokenizer, columns={"text": "text"}).describe()["rows"] == 6


def test_text_beside_its_origin_is_plain_text(tokenizer):
    rows = [{"id": index, "text": f"Text {index}", "source": "ab"[index % 2]} for index in range(6)]
    assert prepared(rows, tokenizer).describe()["format"] == "text"


@pytest.mark.parametrize("column", ["label", "rating", "is_correct"])
@pytest.mark.parametrize("values", [("good", "bad"), (1, 0), (True, False)])
def test_a_mark_that_may_be_a_verdict_or_a_class_is_refused_with_both_readings(column, values, tokenizer):
    rows = [{"question": f"Q{index}", "answer": f"Because {index}", column: values[index % 2]} for index in range(6)]
    with pytest.raises(UserError, match=rf'train\[1\].*"label": "{column}".*"label": null'):
        prepared(rows, tokenizer, on_bad_row="skip")
    assert len(examples(prepared(rows, tokenizer, columns={"label": column}))) == 3
    assert len(examples(prepared(rows, tokenizer, columns={"label": None}))) == 6


def test_a_row_is_whole_or_a_bad_row_unless_a_length_is_given(tokenizer):
    def lengths(characters, **arguments):
        rows = [*pairs(1), {"prompt": "Q", "completion": "B" * characters}]
        data = InstructionDataModule(rows, tokenizer=tokenizer, val_fraction=0, **arguments)
        prepare_for(data, Model())
        return [len(text) for text in answers(data, tokenizer)][1:]

    assert lengths(5000) == [5000]
    assert lengths(9000, on_bad_row="skip") == []
    assert 0 < lengths(9000, max_length=100)[0] < 100
    with pytest.raises(UserError, match=r"train\[1\]: .* 8,192 tokens .* --data.max_length 8192"):
        lengths(9000)


def test_plain_text_keeps_its_windows_on_a_model_with_more_positions(tokenizer):
    data = InstructionDataModule([{"text": "B" * 5000}], tokenizer=tokenizer, val_fraction=0)
    assert prepare_for(data, Model()).describe()["longest"] == 2048


def test_a_limit_draws_from_all_of_sorted_files(tmp_path, tokenizer):
    rows = [{"prompt": f"Q{index}", "completion": f"class {index // 100}"} for index in range(1000)]
    write_jsonl(tmp_path / "a.jsonl", rows[:500])
    write_jsonl(tmp_path / "b.jsonl", rows[500:])
    drawn = answers(prepared(tmp_path, tokenizer, max_rows=100), tokenizer)
    assert len(drawn) == 100 and len(set(drawn)) == 10
    assert answers(prepared(rows, tokenizer, max_rows=100), tokenizer) == drawn


def splits_of(folder, tokenizer, names, **arguments):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f'{{"text": "{name}"}}' if name.endswith("l") else f"About {name}.")
    data = prepared(arguments.pop("train", folder), tokenizer, **arguments)
    return {file["name"].removeprefix(str(folder))[1:]: file["split"] for file in data.describe()["files"]}


def test_documents_are_not_taken_for_splits(tmp_path, tokenizer):
    names = ["dev-setup.md", "load-testing.md", "evaluation.md", "dev/intro.md", "blood_test.txt"]
    assert splits_of(tmp_path, tokenizer, names) == dict.fromkeys(names, "train")


@pytest.mark.parametrize(
    "names", [("a_train.jsonl", "a_test.jsonl"), ("a.jsonl", "a-eval.jsonl"), ("a.txt", "test.txt")]
)
def test_a_name_that_is_a_splits_alone_or_the_training_files_otherwise_is_a_split(names, tmp_path, tokenizer):
    assert splits_of(tmp_path, tokenizer, names) == dict(zip(names, ("train", "test"), strict=True))


def test_a_name_that_may_be_a_split_is_refused_with_both_readings(tmp_path, tokenizer):
    names, doubtful = ["x-ray.jsonl", "blood_test.jsonl"], tmp_path / "blood_test.jsonl"
    with pytest.raises(UserError, match=r"--data\.train .*blood_test.*--data\.test .*blood_test"):
        splits_of(tmp_path, tokenizer, names)
    assert splits_of(tmp_path, tokenizer, names, train=[tmp_path, doubtful]) == dict.fromkeys(names, "train")
    assert splits_of(tmp_path, tokenizer, names, test=doubtful) == {names[0]: "train", names[1]: "test"}


@pytest.mark.parametrize("prompt", ["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "<s>[INST] Q [/INST]"])
def test_text_that_is_templated_already_is_refused(prompt, tokenizer):
    for row in ({"prompt": prompt, "completion": "B"}, {"messages": turns(prompt, "B")}):
        with pytest.raises(UserError, match="a chat template's marker"):
            prepared([row], tokenizer)


def test_an_images_name_is_no_prompt_unless_a_template_makes_it_one(tokenizer):
    rows = [{"file_name": "0001.jpg", "product": "Milk"}]
    with pytest.raises(UserError, match="the model would never see"):
        prepared(rows, tokenizer, columns={"prompt": "file_name", "response": "product"})
    assert len(examples(prepared(rows, tokenizer, columns={"prompt": "{file_name}", "response": "product"}))) == 1


@pytest.mark.parametrize(
    "row", [{"product": "Milk"}, {"text": "A boat."}, {"question": "What is it?", "answer": "A boat."}]
)
def test_a_row_that_names_an_image_is_refused(row, tokenizer):
    with pytest.raises(UserError, match='comes with "file_name"'):
        prepared([row | {"file_name": "photos/0001.JPG"}], tokenizer)


def workbook(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for row, (value, code) in enumerate(cells, 2):
        book.active.append(["Q", value])
        book.active.cell(row, 2).number_format = code
    book.save(path)
    return path


def test_a_number_is_read_as_excel_shows_it(tmp_path, tokenizer):
    shown = {
        (1234.5, "#,##0.00"): "1,234.50",
        (0.1234, "#,##0.0%"): "12.3%",
        (2.675, "0.00"): "2.68",
        (19.9, '"$"#,##0.00'): "$19.90",
        (-1200, '"$"#,##0_);[Red]\\("$"#,##0\\)'): "($1,200)",
        (-5, "#,##0.00\\ [$€-407]"): "-5.00 €",
        (7, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'): "$7.00",
        (7, "000"): "007",
        (5551234, "000-0000"): "555-1234",
        (2500000, '0.0,,"M"'): "2.5M",
        (0.1 + 0.2, "General"): "0.3",
    }
    assert answers(prepared(workbook(tmp_path / "a.xlsx", shown), tokenizer), tokenizer) == list(shown.values())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'<row r="2"', b'<row r="2000000000"', "beyond Excel's limit"),
        (b"<sheetData>", b"<sheetData>" + b" " * 50_000_000, "unpacks to more than the limit"),
    ],
    ids=["rows", "bytes"],
)
def test_a_workbook_past_the_limits_is_refused(old, new, cause, tmp_path, tokenizer):
    path, changed = workbook(tmp_path / "a.xlsx", [(1, "0")]), io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    path.write_bytes(changed.getvalue())
    with pytest.raises(UserError, match=cause):
        prepared(path, tokenizer)


def test_a_table_without_a_header_is_told_to_get_one(tmp_path, tokenizer):
    (tmp_path / "a.tsv").write_text("How many legs have three cats?\t12\nHow many days have two weeks?\t14\n")
    with pytest.raises(UserError, match="add a header line"):
        prepared(tmp_path / "a.tsv", tokenizer)


def test_a_weight_past_the_limit_is_refused(tokenizer):
    with pytest.raises(UserError, match=r"weight must be .* below 10000"):
        prepared([{"path": pairs(2), "weight": 1e30}], tokenizer)


def test_a_bad_mark_among_several_grades_is_not_learned_silently(tokenizer):
    grades = ["excellent", "great", "fair", "poor"]
    rows = [{"question": f"Q{index}", "answer": f"A{index}", "review": grade} for index, grade in enumerate(grades)]
    with pytest.raises(UserError, match=r"train\[3\].* may mark a bad answer"):
        prepared(rows, tokenizer)


@pytest.mark.parametrize("column", ["choices", "passage", "instruction", "Complex_CoT"])
def test_a_column_that_the_answer_may_depend_on_is_refused_with_both_readings(column, tokenizer):
    rows = [{"question": "Which?", "answer": "B", column: "More words"}]
    with pytest.raises(UserError, match="may depend on") as error:
        prepared(rows, tokenizer)
    texts = [tokenizer.decode(examples(prepared(rows, tokenizer, columns=one))[0][0]) for one in flags_in(error)]
    assert ["More words" in text for text in texts] == [True, False]


def flags_in(error):
    return [json.loads(flag) for flag in re.findall("--data.columns '(.*?)'", str(error.value))]


def test_the_advice_for_a_number_keeps_every_column(tokenizer):
    row = {"instruction": "Add", "input": "2 and 2", "reasoning": "Twice two.", "output": 4}
    with pytest.raises(UserError, match="is a number") as error:
        prepared([row], tokenizer)
    [columns] = flags_in(error)
    assert examples(prepared([row], tokenizer, columns=columns)) == examples(
        prepared([row | {"output": "4"}], tokenizer)
    )


def test_a_bad_mark_on_a_turn_or_inside_an_object_is_not_learned_silently(tokenizer):
    question, answer = turns("Q", "B")
    for row in ({"messages": [question, answer | {"rating": "bad"}]}, pairs(1)[0] | {"metadata": {"rating": "bad"}}):
        with pytest.raises(UserError, match="may mark a bad answer"):
            prepared([row], tokenizer)
        assert len(examples(prepared([row], tokenizer, columns={"label": None}))) == 1


def test_a_run_of_format_1_keeps_its_first_rows_and_its_length(tokenizer):
    rows = [*pairs(4), {"prompt": "Q", "completion": "B" * 3000}, *pairs(50)]
    then = prepared(rows[:5], tokenizer, max_length=2048)
    saved = then.state_dict()
    stored = {"date": saved["date"], "tokens": saved["tokens"], "settings": saved["settings"] | {"max_rows": 5}}
    now = prepared(rows, tokenizer, max_rows=5)
    assert examples(now) != examples(then)
    now.load_state_dict(stored)
    assert examples(now) == examples(then)
