"""Each metric on answers that are written out here, against counts that are written out too."""

import json
import math
import random
from functools import partial
from statistics import fmean, stdev

import pytest
from torchmetrics.functional.text import chrf_score, sacre_bleu_score, word_error_rate
from torchmetrics.text import BLEUScore, CHRFScore, ROUGEScore, WordErrorRate

from lightning_lora._chat.conversation import Conversation
from lightning_lora._evaluation.cases import Case, has_form
from lightning_lora._evaluation.intervals import difference_of_shares, jackknife
from lightning_lora._evaluation.metrics import Reply
from lightning_lora._evaluation.numbers import final_result
from lightning_lora._evaluation.scoring import Scorer, read_choices
from lightning_lora._stored.adapter_record import AnswerForm, Label
from lightning_lora.errors import UserError
from tests import tiny

SENTENCES = [
    (["The pub by the river serves cheap food.", "Cheap food is served at a pub."], "A pub by the river serves food."),
    (["It is a family friendly coffee shop in the centre."], "It is a family friendly shop."),
    (["Alimentum has a high rating, and is near the Café."], "Alimentum has a high rating, and is near the Café."),
    (["There is no such place in the city."], ""),
]


def scored(rows, metrics=None):
    """Each row is its references and an answer."""
    references = [[given] if isinstance(given, str) else given for given, _ in rows]
    cases = [
        Case((i, 0, 1), f"row {i}", None, Conversation(f"Q{i}"), [i], i, texts) for i, texts in enumerate(references)
    ]
    return Scorer(cases, read_choices(metrics)).score([Reply(answer, bool(answer)) for _, answer in rows])


def test_json_is_scored_as_a_whole_and_by_field():
    reference = '{"team": "billing", "urgent": true, "to": {"floor": 1}}'
    answers = [
        reference,
        '{"to":{"floor":1.0},"urgent":true,"team":"billing"}',
        '{"team": "billing", "urgent": 1, "to": {"floor": 1}}',
        '{"team": "sales", "urgent": true}',
        f"```json\n{reference}\n```",
        '{"team": "billing", "urgent": NaN}',
        "[" * 5000,
        "",
    ]
    counts = {"exact_match": 1, "json_valid": 4, "json_match": 2, "stopped": 7}
    counts |= {"field/team": 3, "field/urgent": 3, "field/to.floor": 3}
    scores = scored([(reference, answer) for answer in answers])
    assert scores.values == {name: count / 8 for name, count in counts.items()}
    assert [scores.verdict(row)[1] for row in range(4)] == [1, 1, 0, 0]


def test_a_field_counts_only_where_a_reference_has_it_and_a_fence_only_if_that_has_one():
    scores = scored([('```json\n{"a": 1, "b": null}\n```', '```\n{"a": 1}\n```'), ('{"a": 2}', '{"a": 2, "b": null}')])
    assert (scores.values["field/a"], scores.values["field/b"], scores.values["json_valid"]) == (1, 0, 1)
    assert scores.scorer.measures["field/b"].rows == [0]


def test_macro_f1_and_the_confusion_matrix_count_an_unknown_label_as_a_miss():
    generator, labels = random.Random(0), ["no", "rare", "yes"]
    rows = [(generator.choice(["no", "yes", "yes"]), generator.choice(["no", "yes", "Yes."])) for _ in range(40)]
    rows.append(("rare", "no"))

    def f1(label):
        hits = rows.count((label, label))
        return 2 * hits / sum((truth == label) + (answer == label) for truth, answer in rows)

    scores = scored(rows)
    assert list(scores.values) == ["exact_match", "macro_f1", "stopped"]
    assert scores.values["macro_f1"] == pytest.approx(fmean(map(f1, labels)))
    assert scores.confusion() == [[rows.count((truth, answer)) for answer in [*labels, "Yes."]] for truth in labels]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,250\n\nQuestion: what is 9?", 1250),
        ("So she pays $18.00.", 18),
        ("The answer is -5. ", -5),
        ("From 10-4 we get \\boxed{6} apples in 2 bags", 6),
        ("#### 1. Add them\nThat makes 12", 12),
        ("The answer is **18** for 2 kids", 18),
        ("It takes 3-4", 4),
        ("half, or 1/2", 0.5),
        ("1/0", None),
        ("none", None),
    ],
)
def test_the_final_number_is_the_marked_one_or_else_the_last(text, number):
    assert final_result(text) == (number and {number})


@pytest.mark.parametrize(
    ("reference", "answer", "is_right"),
    [
        ("#### 2", r"\boxed{\frac{1}{2}}", False),
        ("#### 2", r"That leaves $\frac{1}{2}$ of it", False),
        ("#### 5", r"\boxed{2\sqrt{5}}", False),
        ("#### 2", "It is 3^2", False),
        ("#### 0.5", r"\boxed{3}? No: \boxed{\dfrac12}", True),
        ("#### 70000", r"\boxed{70{,}000}", True),
        ("#### 64", r"\boxed{64\text{ cm}^2}", True),
        ("#### 64", "The area is 64 cm^2", True),
        ("#### 5", r"It was \$3, and with $2 more it is $5", True),
        (r"So $\boxed{\frac{3}{4}}$.", r"\boxed{0.75}", True),
        (r"So $\boxed{\frac{3}{4}}$.", r"\boxed{\frac{1}{4}}", False),
        (r"\boxed{x^2 + 2x + 1}", r"\boxed{(x+1)^2}", True),
        (r"\boxed{(1, 2)}", r"\boxed{(3, 2)}", False),
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt{2}}}", True),
        ("#### 5", r"\boxed{9^{9^{9^9}}}", False),
        ("-3", "答案是-3", True),
        ("3", "答案是-3", False),
        ("5", "Das sind 2,5", False),
        ("2.5", "Das sind 2,5", True),
        ("70000", "Das sind 70.000", True),
        ("1234.5", "Das sind 1.234,50 Euro", True),
        ("70000", "Cela fait 70\u202f000", True),
        ("3125", "It is 3.125", False),
        ("1e-05", "It is 0.00001", True),
        ("1e-05", "It is 5", False),
        ("1234", "It is 1.234E+03.", True),
        ("2", "She has 2eggs", True),
    ],
)
def test_formulas_and_local_spellings_are_compared_by_their_values(reference, answer, is_right):
    assert scored([(reference, answer)]).values["final_number"] == is_right


def test_rouge_takes_each_script_by_its_own_words():
    texts = [f"The harbour office opens at nine on day {day}, unless it storms." for day in range(9)] + [
        "船早上离开了港口。"
    ]
    assert scored([(text, text) for text in texts]).values["rouge_l"] == 1


@pytest.mark.skipif(not tiny.SHARED_DATA.exists(), reason="needs the shared data")
def test_every_gsm8k_answer_gives_its_number():
    lines = (tiny.SHARED_DATA / "gsm8k_train_2000.jsonl").read_text().splitlines()
    answers = [json.loads(line)["answer"] for line in lines]
    rows = [(answer, f"So it is {int(answer.split('####')[1].replace(',', ''))}.") for answer in answers]
    assert scored(rows).values == {"exact_match": 0, "final_number": 1, "stopped": 1}


def longest_common(first, second):
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = list(lengths)
        for at, other in enumerate(second):
            lengths[at + 1] = before[at] + 1 if word == other else max(before[at + 1], lengths[at])
    return lengths[-1]


def test_free_text_is_scored_against_all_references():
    def rouge(answer, reference):
        texts = ("".join(c if c.isascii() and c.isalnum() else " " for c in t.lower()) for t in (answer, reference))
        first, second = (text.split() for text in texts)
        return 2 * longest_common(first, second) / (len(first) + len(second))

    references, answers = map(list, zip(*SENTENCES, strict=True))
    assert scored(SENTENCES).values == pytest.approx(
        {
            "exact_match": 0.25,
            "rouge_l": fmean(max(rouge(answer, text) for text in texts) for texts, answer in SENTENCES),
            "bleu": float(sacre_bleu_score(answers, references)),
            "stopped": 0.75,
        }
    )


@pytest.mark.parametrize(
    "text", ["東京は日本の首都です", "Москва является столицей большой страны", "यह एक छोटा सा वाक्य है"]
)
def test_other_scripts_are_scored_too(text):
    assert scored([(text, text)]).values == {"exact_match": 1, "rouge_l": 1, "bleu": 1, "stopped": 1}
    assert 0.5 < scored([(text, text[:-3])]).values["rouge_l"] < 1


def test_in_mixed_data_each_metric_has_the_rows_of_its_kind():
    scores = scored([*SENTENCES, ('{"a": 1}', "x"), ('{"a": 2}', '{"a":2}'), ("#### 4", "4"), ("12", "13")])
    rows = {name: list(measure.rows) for name, measure in scores.scorer.measures.items()}
    assert (rows["rouge_l"], rows["json_valid"], rows["final_number"]) == ([0, 1, 2, 3], [4, 5], [6, 7])
    assert scores.values["json_match"] == scores.values["final_number"] == 0.5


def test_named_metrics_replace_the_automatic_ones():
    assert list(scored(SENTENCES, "bleu").values) == ["exact_match", "bleu", "stopped"]
    with pytest.raises(UserError, match="json_valid cannot be measured: it needs a reference that is a JSON"):
        scored(SENTENCES, ["json_valid"])
    with pytest.raises(UserError, match=r"Unknown metric 'rouge'\. Use auto, exact_match"):
        read_choices("rouge")


def test_a_users_function_gets_what_its_parameters_name():
    def shorter(answer, reference):
        return len(answer) < len(reference) - 3

    def counts(answer, references, prompt):
        return {"count": len(references), "number": int(prompt[1:])}

    scores = scored(SENTENCES, [shorter, counts])
    assert [scores.values[name] for name in ("shorter", "count", "number")] == [0.75, 1.25, 1.5]
    assert scores.verdict(2) == ("shorter", 0)


def test_a_torchmetrics_metric_gets_the_references_in_the_form_that_it_takes():
    references, answers = map(list, zip(*SENTENCES, strict=True))
    given = ["torchmetrics.text.CHRFScore", WordErrorRate, BLEUScore(2), ROUGEScore(rouge_keys="rouge1")]
    values = scored(SENTENCES, given).values
    assert values["chrf_score"] == pytest.approx(float(chrf_score(answers, references)))
    assert values["word_error_rate"] == pytest.approx(
        float(word_error_rate(answers, [texts[0] for texts in references]))
    )
    assert values["bleu_score"] == pytest.approx(float(BLEUScore(2)(answers, references)))
    assert "rouge1_recall" in values


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda answer: 1, "lambda failed on the answer .*TypeError"),
        (lambda answer, reference: "good", "must give one finite number or a bool, and gave 'good'"),
        (lambda answer, reference: math.nan, "must give one finite number"),
        (lambda answer, reference: {"stopped": 1}, "Two metrics have the name stopped"),
        (partial(CHRFScore, n_char_order=-1), "chrf_score failed"),
        ("math.pi", "is a float, not a function"),
        ("no_such_module.score", "Cannot import the metric no_such_module.score"),
    ],
)
def test_a_mistake_in_a_users_metric_is_named(metric, message):
    with pytest.raises(UserError, match=message):
        scored(SENTENCES, [metric])


def paired(both, only_first, only_second, neither):
    pairs = [(1, 1)] * both + [(1, 0)] * only_first + [(0, 1)] * only_second + [(0, 0)] * neither
    return list(zip(*pairs, strict=True))


@pytest.mark.parametrize(
    ("rows", "chances"), [(32, (0.5, 0.2, 0.1, 0.2)), (32, (0, 0.05, 0, 0.95)), (10, (0.8, 0.1, 0, 0.1))]
)
def test_the_interval_on_right_and_wrong_holds_the_true_difference_19_times_in_20(rows, chances):
    generator, held = random.Random(0), 0
    for _ in range(1000):
        drawn = generator.choices(range(4), chances, k=rows)
        low, high = difference_of_shares(*paired(*map(drawn.count, range(4))))
        held += low <= chances[1] - chances[2] <= high
    assert held >= 935


def test_one_right_answer_in_32_is_no_proof_and_32_are():
    low, high = difference_of_shares(*paired(0, 1, 0, 31))
    assert low < 0 < high < 0.2
    assert difference_of_shares(*paired(0, 32, 0, 0))[0] > 0.8


def test_the_jackknife_of_a_mean_is_the_paired_t_interval():
    differences = [0.1, 0.3, -0.2, 0.05, 0.4, 0.0, 0.15, 0.2, -0.1, 0.25]
    reach = 2.2622 * stdev(differences) / math.sqrt(10)  # from a table of Student's t
    found = jackknife(lambda rows: fmean(differences[row] for row in rows), 10, 200, is_share=True)
    assert found == pytest.approx((fmean(differences) - reach, fmean(differences) + reach), abs=1e-4)


@pytest.mark.parametrize(("other", "is_kept"), [("a new label", True), ("A haiku has three lines. " * 5, False)])
def test_rows_that_mix_labels_with_prose_are_not_scored_as_labels(other, is_kept):
    form = AnswerForm(labels=[Label("yes", [1]), Label("no", [2])])
    cases = [Case((0, 0, 0), "", None, Conversation("?"), [1], (0, 0), [text]) for text in ("yes", "no", other)]
    assert has_form(cases, form) == is_kept
