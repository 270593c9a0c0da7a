"""The loss is on what the assistant says and on its stop token, under any chat template."""

import importlib.util
import json
import re
from datetime import date
from pathlib import Path

import pytest
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_lora._chat.messages import Chat, read_messages
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._chat.template import Template
from lightning_lora._chat.values import BadRowError
from lightning_lora.data._tokens.examples import chat_examples
from lightning_lora.errors import UserError
from tests.data.samples import CHATML, TOOLS, call, examples, learned, make_tokenizer, own_ids, prepared, turns

pytestmark = pytest.mark.slow

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
STOPS = {
    "llama3": "<|eot_id|>",
    "qwen": "<|im_end|>",
    "gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "phi4_mini": "<|end|>",
    "phi4": "<|im_end|>",
    "phi3": "<|end|>",
    "mistral": "<eos>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
}
WORDS = re.compile(r"RULES|USER\d|ANSWER\d|RESULT|PORT")
CHAT = turns("USER1", "ANSWER1", "USER2", "ANSWER2", system="RULES")
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "call_1"}
TOOL_CHAT = [*turns("USER1"), call({"port": "PORT"}), RESULT, *turns("", "ANSWER1", "USER2", "ANSWER2")[1:]]


def stretches(data, tokenizer):
    return [stretch for example in learned(data, tokenizer) for stretch in example]


@pytest.mark.parametrize("name", NAMES)
def test_each_shipped_template_learns_the_answers_and_their_stop_tokens(name, shipped):
    tokenizer = make_tokenizer(shipped(name))
    data = prepared([{"messages": CHAT}], tokenizer, max_length=20_000)
    found, description = stretches(data, tokenizer), data.describe()
    assert [WORDS.findall(stretch) for stretch in found] == [["ANSWER1"], ["ANSWER2"]]
    [stop] = tokenizer.convert_ids_to_tokens(description["stop_token_ids"])
    assert stop == next((token for family, token in STOPS.items() if name.startswith(family)), stop)
    assert all(stretch.endswith(stop) and stretch.count(stop) == 1 for stretch in found)

    chat = turns("RULES\n\nUSER1", "ANSWER1", "USER2", "ANSWER2") if description["folded"] else CHAT
    if name.startswith(("idefics", "llava", "smolvlm")):
        chat = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    ids, labels = examples(data)[-1]
    assert WORDS.findall(tokenizer.decode(ids)) == ["RULES", "USER1", "ANSWER1", "USER2", "ANSWER2"]
    prompt = own_ids(tokenizer, chat[:-1], add_generation_prompt=True)
    assert (ids[: len(prompt)], labels[len(prompt) - 1], labels[len(prompt)]) == (prompt, -100, ids[len(prompt)])
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    if whole.startswith(tokenizer.decode(prompt)):
        assert tokenizer.decode(ids) == whole + stop * name.startswith("glm")


@pytest.mark.parametrize("name", NAMES)
def test_each_shipped_template_learns_a_tool_call_or_says_that_it_cannot(name, shipped):
    chat = json.loads(json.dumps(TOOL_CHAT).replace("call_1", "call00001"))  # Mistral's want nine letters or digits
    tokenizer, row = make_tokenizer(shipped(name)), {"messages": chat, "tools": TOOLS}
    try:
        whole = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False)
    except Exception:
        whole = ""
    if not all(word in whole for word in ("Where.", "PORT", "RESULT")):
        with pytest.raises(UserError, match=r"train\[0\]: the chat template (would drop|refuses)"):
            prepared([row], tokenizer, max_length=20_000)
        return
    data = prepared([row], tokenizer, max_length=20_000)
    found = stretches(data, tokenizer)
    assert [WORDS.findall(stretch) for stretch in found] == [["PORT"], ["ANSWER1"], ["ANSWER2"]]
    assert found[0].endswith(tuple(tokenizer.convert_ids_to_tokens(data.describe()["stop_token_ids"])))
    prompt = tokenizer.apply_chat_template(chat[:-1], tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(examples(data)[-1][0]).startswith(whole if whole.startswith(prompt) else prompt)


AWKWARD = st.lists(
    st.sampled_from(["<|im_end", "im_start|>assistant\n", "eos>", "/INST]", "assistant", "{{ x }}", "\n", " ", "A"])
    | st.text(st.characters(exclude_categories=["Cs"]), max_size=4),
    min_size=1,
    max_size=5,
).map("".join)


def is_answer(text):
    """A stop token at its end would be removed."""
    return text.strip() and not text.rstrip().endswith(("<eos>", "<|im_end|>"))


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "phi3", "mistral"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.tuples(AWKWARD, AWKWARD.filter(is_answer)), min_size=1, max_size=3))
def test_no_content_can_mislead_the_mask(name, texts, shipped):
    tokenizer, chat = make_tokenizer(shipped(name)), turns(*(text for pair in texts for text in pair))
    data = prepared([{"messages": chat}], tokenizer)
    ids, labels = examples(data)[-1]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat, tokenize=False)
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    stop = next(token for family, token in STOPS.items() if name.startswith(family))
    assert [stretch.removesuffix(stop).strip() for stretch in stretches(data, tokenizer)] == [
        answer.strip() for _, answer in texts
    ]
    assert all(stretch.endswith(stop) for stretch in stretches(data, tokenizer))


def test_the_mask_equals_that_of_generation_tags():
    tagged = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}",
    )
    tokenizer = make_tokenizer(tagged)
    judged = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    [(ids, labels)] = examples(prepared([{"messages": CHAT}], tokenizer))
    assert (ids, [int(label >= 0) for label in labels]) == (judged["input_ids"], judged["assistant_masks"])


def test_a_stop_token_that_is_also_the_pad_token_is_learned_and_bos_comes_once(shipped):
    tokenizer = make_tokenizer(shipped("mistral"), adds_bos=True)
    [(ids, labels)] = examples(prepared([{"messages": CHAT}], tokenizer))
    assert labels.count(tokenizer.pad_token_id) == 2
    assert ids.count(tokenizer.bos_token_id) == 1


def test_qwen3_learns_each_turn_with_its_reasoning_as_it_will_meet_it(shipped, caplog):
    tokenizer, chat = make_tokenizer(shipped("qwen3")), turns("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "A2")
    chat[3]["reasoning_content"] = "R2"
    data = prepared([{"messages": chat}], tokenizer)
    assert [ids for ids, _ in examples(data)] == [own_ids(tokenizer, chat[:2]), own_ids(tokenizer, chat)]
    assert learned(data, tokenizer) == [[f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>"] for n in (1, 2)]
    assert data.describe()["split_by_turn"] == 1
    assert "one example for each assistant turn" in caplog.text


def test_template_arguments_reach_the_template_and_are_recorded(shipped, caplog):
    tokenizer, arguments = make_tokenizer(shipped("qwen3")), {"enable_thinking": False, "enable_thinkin": 1}
    data = prepared([{"messages": turns("Q", "A")}], tokenizer, chat_template_kwargs=arguments)
    assert learned(data, tokenizer) == [["A<|im_end|>"]]
    assert data.describe()["chat_template_kwargs"] == arguments
    assert caplog.messages == ["chat_template_kwargs sets 'enable_thinkin', which the chat template never reads."]


def test_phi3_markers_that_swallow_white_space_get_no_loss_and_neither_does_its_last_eos(shipped):
    tokenizer = make_tokenizer(shipped("phi3"), rstrip=True)
    data = prepared([{"messages": turns("Q", " \nB1", "Q", "B2")}], tokenizer)
    assert learned(data, tokenizer) == [["B1<|end|>", "B2<|end|>"]]
    assert examples(data)[0][0][-1] == tokenizer.eos_token_id


def test_a_system_turn_that_is_refused_or_dropped_goes_into_the_user_turn(shipped, caplog):
    only_while_asking = CHATML.replace("in messages", "in messages if m.role != 'system' or add_generation_prompt")
    for template in (
        shipped("gemma"),
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
        only_while_asking,
    ):
        tokenizer = make_tokenizer(template)
        data = prepared([{"messages": turns("Q", "A", system="S")}], tokenizer)
        assert examples(data)[0][0] == own_ids(tokenizer, turns("S\n\nQ", "A"))
    assert caplog.text.count("system prompt inside a user turn") == 3


def test_turns_of_one_speaker_are_joined_where_roles_must_alternate(shipped):
    tokenizer = make_tokenizer(shipped("gemma"))
    data = prepared([{"messages": turns("Q1") + turns("Q2", "A")}], tokenizer)
    assert examples(data)[0][0] == own_ids(tokenizer, turns("Q1\n\nQ2", "A"))
    assert data.describe()["joined"] == 1


def test_tool_arguments_are_never_encoded_twice(shipped):
    tokenizer = make_tokenizer(shipped("qwen2_5"))
    rows = [{"messages": [*turns("Q"), call(given)], "tools": TOOLS} for given in ('{"port":"A"}', {"port": "A"})]
    expected = '<tool_call>\n{"name": "tide", "arguments": {"port": "A"}}\n</tool_call><|im_end|>'
    assert learned(prepared(rows, tokenizer), tokenizer) == [[expected]] * 2


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("{{ c.function.name + c.function.arguments }}", 'tide{"port": "A"}'),
        ("{{ c.function.name }}{{ c.function.arguments }}", 'tide{"port": "A"}'),
        (
            "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.name + c.function.arguments | tojson }}",
            'tide{"port": "A"}',
        ),
    ],
)
def test_calls_are_put_as_the_template_takes_them(spelling, expected):
    tokenizer = make_tokenizer(
        CHATML.replace("{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}" + spelling + "{% endfor %}")
    )
    data = prepared([{"messages": [*turns("Q"), call({"port": "A"})]}], tokenizer)
    assert learned(data, tokenizer) == [[expected + "<|im_end|>"]]


def test_a_template_that_would_lose_calls_or_answers_is_an_error(tokenizer, shipped):
    with pytest.raises(UserError, match=r"would drop a tool call. .* --data.chat_template chatml"):
        prepared([{"messages": [*turns("Q"), call({}, "Looking.")]}], tokenizer)
    with pytest.raises(UserError, match="would drop the row's tools"):
        prepared([{"messages": turns("Q", "A"), "tools": TOOLS}], tokenizer)
    with pytest.raises(UserError, match="would drop or alter part of an answer"):
        prepared([{"messages": turns("Q", "A" * 50)}], make_tokenizer(CHATML.replace("m.content", "m.content[:30]")))


@pytest.mark.parametrize(
    ("name", "answer", "event"),
    [
        ("llama3", {"content": "A<eos>B"}, "control_tokens"),
        ("llama3", {"content": "A\xa0B"}, "unusual_spelling"),
    ],
)
def test_what_a_user_would_not_expect_is_counted_and_told(name, answer, event, shipped, caplog):
    data = prepared([{"messages": [*turns("Q"), {"role": "assistant", **answer}]}], make_tokenizer(shipped(name)))
    assert data.describe()[event] == 1
    assert "1 of 1 rows" in caplog.text


def long_chat(exchanges):
    rounds = [
        [*turns(f"USER{n} " * 5), *([call({"port": "PORT"}), RESULT] * (n % 4 == 1)), turns("", "ANSWER " * 9)[1]]
        for n in range(exchanges)
    ]
    return [turn for exchange in rounds for turn in exchange]


@pytest.mark.parametrize("name", NAMES)
def test_a_long_chat_gives_the_examples_that_rendering_each_turn_whole_gives(name, shipped, monkeypatch):
    renderer = ChatRenderer(make_tokenizer(shipped(name)), date(2000, 1, 1))

    def examples_of(chat, max_length):
        try:
            renderings = renderer.render_examples(chat, "assistant", max_length, set())
        except BadRowError as error:
            return str(error)
        return [one[:2] for one in chat_examples(renderer.encoder, renderings, max_length, "assistant") if one.spans]

    plain = turns(*(f"Turn {number}." for number in range(23)), system="RULES")
    for messages, tools, max_length in ((plain, None, 20_000), (plain[:-1], None, 200), (long_chat(9), TOOLS, 20_000)):
        chat = Chat(read_messages(messages, ""), tools)
        in_linear_time = examples_of(chat, max_length)
        with monkeypatch.context() as turn_by_turn:
            turn_by_turn.setattr(ChatRenderer, "_render_long", lambda *_: None)
            assert in_linear_time == examples_of(chat, max_length)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_the_turns_rendered_grow_no_faster_than_the_chat_or_its_tokens(name, shipped, monkeypatch):
    tokenizer, rendered = make_tokenizer(shipped(name)), []
    render = Template.render
    monkeypatch.setattr(Template, "render", lambda *args, **kw: rendered.append(len(args[1])) or render(*args, **kw))

    def cost(count):
        rendered.clear()
        data = prepared([{"messages": turns(*["Some words."] * count)}], tokenizer, max_length=4000)
        return sum(rendered), data.describe()["tokens"]

    (few, few_tokens), (many, many_tokens) = cost(40), cost(400)
    assert many / few < 1.2 * max(10, many_tokens / few_tokens)


def test_an_answer_that_starts_like_the_rest_of_the_prompt_is_learned_whole(shipped):
    tokenizer = make_tokenizer(shipped("deepseek_r1_distill"))
    data = prepared([{"messages": turns("Q", "<think> is a tag")}], tokenizer)
    assert learned(data, tokenizer) == [["\n</think>\n\n<think> is a tag<｜end▁of▁sentence｜>"]]


def test_weight_and_train_on_choose_the_turns(tokenizer):
    chat = turns("Q1", "B1", "Q2", "B2", "Q3", "B3", "Q4")
    chat[5]["weight"] = 0
    rows = [{"messages": chat}]
    assert learned(prepared(rows, tokenizer), tokenizer) == [["B1<|im_end|>", "B2<|im_end|>"]]
    assert learned(prepared(rows, tokenizer, train_on="last"), tokenizer) == [["B2<|im_end|>"]]
    ids = own_ids(tokenizer, chat)
    assert examples(prepared(rows, tokenizer, train_on="all")) == [(ids, [-100, *ids[1:]])]


def test_a_greeting_is_context(tokenizer):
    data = prepared([{"messages": turns("", "Hello.", "Q", "B")[1:]}], tokenizer)
    assert learned(data, tokenizer) == [["B<|im_end|>"]]
    assert data.describe()["unprompted"] == 1


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_date_is_that_of_the_run_and_comes_back_on_resume(name, shipped, monkeypatch):
    tokenizer, rows = make_tokenizer(shipped(name)), [{"messages": turns("Q", "A")}]

    class Past(date):
        @classmethod
        def today(cls):
            return date(2021, 3, 4)

    with monkeypatch.context() as patch:
        patch.setattr("lightning_lora.data._module.date", Past)
        first = prepared(rows, tokenizer)
    assert re.search("04 Mar 2021|2021-03-04", tokenizer.decode(examples(first)[0][0]))
    assert first.describe()["template_date"] == "2021-03-04"
    assert first.describe()["chat_template_kwargs"] == ({"date_string": "04 Mar 2021"} if name == "llama3_2" else {})
    assert first.export_tokenizer().chat_template == shipped(name)

    later = prepared(rows, tokenizer)
    assert examples(later) != examples(first)
    later.load_state_dict(first.state_dict())
    assert examples(later) == examples(first)
    assert later.state_dict() == first.state_dict()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_base_model_gets_the_plain_template_and_exports_it(adds_bos, tmp_path):
    tokenizer = make_tokenizer(None, adds_bos=adds_bos)
    data = prepared([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer)
    data.export_tokenizer().save_pretrained(tmp_path)
    [(ids, _)] = examples(data)
    assert ids == own_ids(transformers.AutoTokenizer.from_pretrained(tmp_path), TOOL_CHAT, tools=TOOLS)
    assert ids.count(tokenizer.bos_token_id) == adds_bos
    assert stretches(data, tokenizer)[1:] == ["ANSWER1<eos>", "ANSWER2<eos>"]
    assert tokenizer.chat_template is None


def test_a_template_from_a_file_or_by_name(tmp_path, tokenizer):
    rows, other = [{"messages": turns("Q", "B")}], CHATML.replace("<|im_end|>", "<eos>")
    (tmp_path / "t.jinja").write_text(other, encoding="utf-8-sig")
    assert learned(prepared(rows, tokenizer, chat_template=tmp_path / "t.jinja"), tokenizer) == [["B<eos>"]]
    several = make_tokenizer()
    several.chat_template = {"default": CHATML, "other": other}
    assert learned(prepared(rows, several), several) == [["B<|im_end|>"]]
    assert learned(prepared(rows, several, chat_template="other"), several) == [["B<eos>"]]
    for template, cause in {
        "absent": "neither a file nor",
        "{% if %}": "not valid Jinja",
        "{{ 1 }}": "cannot show",
    }.items():
        with pytest.raises(UserError, match=cause):
            prepared(rows, tokenizer, chat_template=template)


def test_a_template_whose_answers_the_model_could_not_end_is_refused(tokenizer):
    for ending, told in {"": "with no token", "<done>": "<done>, which is not a special token"}.items():
        template = "{% for m in messages %}{{ m.content }}" + ending + "\n{% endfor %}"
        with pytest.raises(UserError, match=f"{told}.* would not learn to stop"):
            prepared([{"messages": turns("Q", "B")}], tokenizer, chat_template=template)


def test_a_tokenizer_without_offsets():
    tokenizer = transformers.ByT5Tokenizer()
    data = prepared([{"messages": turns("Qé", "Bé", "Q", "C")}], tokenizer)
    assert learned(data, tokenizer) == [["Bé</s>", "C</s>"]]
