"""Models that are no causal LMs, trained in a module of the user's own and loaded by stock PEFT."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers as tf
from lightning import LightningModule
from torch import nn

from examples import text_classifier
from lightning_lora import apply_lora, commands, lora_state_dict
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SEQ2SEQ = {"d_model": 16, "vocab_size": 40, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
LAYERS = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
RANDOM = torch.Generator().manual_seed(0)
IDS = torch.randint(2, 40, (2, 6), generator=RANDOM)
TEXT, PAIR = {"input_ids": IDS}, {"input_ids": IDS, "decoder_input_ids": IDS}
SOUND = torch.randn(2, 4, 12, generator=RANDOM)

BERT = tf.BertConfig(vocab_size=40, **SMALL)
BASES = {
    "bert": lambda: tf.BertModel(BERT),
    "bert without a pooler": lambda: tf.BertForMaskedLM(BERT),
    "distilbert": lambda: tf.DistilBertModel(tf.DistilBertConfig(vocab_size=40, dim=16, n_layers=1, n_heads=2)),
    "roberta": lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(vocab_size=40, **SMALL)),
    "llama": lambda: tiny.model(pad_token_id=0),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(d_ff=16, d_kv=8, num_layers=1, num_heads=2, **SEQ2SEQ)),
    "vit": lambda: tf.ViTModel(tf.ViTConfig(image_size=8, patch_size=4, **SMALL)),
    "whisper": lambda: tf.WhisperForConditionalGeneration(
        tf.WhisperConfig(num_mel_bins=4, max_source_positions=6, bos_token_id=1, **SEQ2SEQ, **LAYERS)
    ),
    "wav2vec2": lambda: tf.Wav2Vec2Model(
        tf.Wav2Vec2Config(conv_dim=[8], conv_kernel=[4], conv_stride=[2], mask_time_prob=0, layerdrop=0, **SMALL)
    ),
}
CASES = [
    ("bert", "ForSequenceClassification", TEXT, "SEQ_CLS", ["classifier"]),
    ("bert without a pooler", "ForSequenceClassification", TEXT, "SEQ_CLS", ["bert.pooler", "classifier"]),
    ("bert", "ForTokenClassification", TEXT, "TOKEN_CLS", ["classifier"]),
    ("bert", "ForQuestionAnswering", TEXT, "QUESTION_ANS", ["qa_outputs"]),
    ("bert", "ForMultipleChoice", {"input_ids": IDS[None]}, None, ["classifier"]),
    ("bert", "", TEXT, "FEATURE_EXTRACTION", None),
    ("bert without a pooler", "ForMaskedLM", TEXT, None, None),
    ("bert", "ForMaskedLM", TEXT, None, ["cls"]),
    ("distilbert", "ForSequenceClassification", TEXT, "SEQ_CLS", ["pre_classifier", "classifier"]),
    ("roberta", "ForSequenceClassification", TEXT, "SEQ_CLS", ["classifier"]),
    ("llama", "ForSequenceClassification", TEXT, "SEQ_CLS", ["score"]),
    ("t5", "ForSeq2SeqLM", PAIR, "SEQ_2_SEQ_LM", None),
    ("vit", "ForImageClassification", {"pixel_values": SOUND.repeat(1, 4, 1).view(2, 3, 8, 8)}, None, ["classifier"]),
    ("whisper", "ForSpeechSeq2Seq", {"input_features": SOUND, "decoder_input_ids": IDS}, None, None),
    ("whisper", "ForAudioClassification", {"input_features": SOUND}, None, ["projector", "classifier"]),
    ("wav2vec2", "ForCTC", {"input_values": SOUND.flatten(1)}, None, ["lm_head"]),
]


class Mine(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, inputs):
        return (output_of(self.model, inputs).float() - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)


def output_of(model, inputs):
    output = model(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


def train(model, inputs, folder):
    runs.trainer(AdapterExport(folder)).fit(Mine(model), runs.loader(inputs, inputs))
    return output_of(model.eval(), inputs), json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(("base", "task", "inputs", "task_type", "whole"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES])
def test_the_cards_code_loads_the_export_and_gives_our_outputs(
    base, task, inputs, task_type, whole, tmp_path, monkeypatch
):
    BASES[base]().save_pretrained(tmp_path / "base")
    options = {"num_labels": 3} if "Classification" in task else {}
    model = getattr(tf, f"AutoModel{task}").from_pretrained(tmp_path / "base", **options)
    before = copy.deepcopy(model.state_dict())
    expected, config = train(apply_lora(model), inputs, tmp_path / "adapter")
    assert (config["task_type"], config.get("modules_to_save")) == (task_type, whole)
    for key, tensor in lora_state_dict(model).items():
        assert "lora_" in key or not torch.equal(tensor, before[key]) or "bias" in key, key
    assert whole in (None, ["cls"]) or any(
        key.startswith(whole[-1]) and "lora_" not in key for key in lora_state_dict(model)
    )

    monkeypatch.chdir(tmp_path / "adapter")
    code, found = re.search("```python\n(.*)```", (tmp_path / "adapter/README.md").read_text(), re.DOTALL)[1], {}
    exec(code, found)
    torch.testing.assert_close(output_of(found["model"], inputs), expected, atol=1e-5, rtol=1e-4)
    if task_type is None:
        loaded = peft.AutoPeftModel.from_pretrained(".", **options)
        torch.testing.assert_close(output_of(loaded, inputs), expected, atol=1e-5, rtol=1e-4)
    else:
        with pytest.raises(UserError, match="only on causal language models"):
            commands.verify(".")


def test_the_classifier_example_exports_the_model_that_it_trained(tmp_path, capsys):
    tf.BertModel(tf.BertConfig(vocab_size=tiny.VOCABULARY, **SMALL)).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    module = text_classifier.main(str(base), tmp_path, epochs=1).eval()
    labels = list(module.model.config.id2label.values())
    assert capsys.readouterr().out.split()[-1] in labels and (tmp_path / "profile/profile.json").is_file()
    loaded = peft.PeftModel.from_pretrained(text_classifier.load_classifier(str(base), labels), tmp_path / "adapter")
    torch.testing.assert_close(loaded(**module.tokenizer(["Hello"], return_tensors="pt")).logits, module(["Hello"]))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = tf.BertModel(BERT, add_pooling_layer=False)
        self.mix, self.norm, self.head = nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, input_ids):
        return self.head(self.norm(self.mix(self.bert(input_ids)[0].mean(1))))


def test_a_plain_module_is_exported_with_its_own_layers_and_running_statistics(tmp_path):
    base = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    expected, config = train(apply_lora(copy.deepcopy(base), modules_to_save=["2"]), {"input": SOUND[0]}, tmp_path)
    assert (config["task_type"], config["modules_to_save"]) == (None, ["1", "2"])
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path).eval()(SOUND[0]), expected)


@pytest.mark.parametrize("options", [{}, {"targets": "attention"}, {"modules_to_save": []}], ids=str)
def test_new_layers_beside_a_pretrained_backbone_are_its_task_head(options, tmp_path):
    model, fresh = Net(), Net()
    fresh.bert.load_state_dict(model.bert.state_dict())
    expected, config = train(apply_lora(model, **options), TEXT, tmp_path)
    assert config["task_type"] is None and model.head.weight.requires_grad == ("modules_to_save" not in options)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(fresh, tmp_path).eval()(IDS), expected, atol=1e-4, rtol=0)


def test_torchs_encoder_keeps_its_adapters_in_eval_mode(caplog):
    model = apply_lora(nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 16, 0, batch_first=True), 2))
    judge.stir(model)
    mask = torch.zeros(2, 4, dtype=torch.bool)
    expected = model(SOUND, src_key_padding_mask=mask)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(SOUND, src_key_padding_mask=mask), expected)
    assert "merge_and_unload" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("modules_to_save", [None, [], ["LayerNorm"]])
def test_a_fresh_head_is_exported_however_it_was_trained(modules_to_save, dtype, tmp_path):
    tf.BertModel(BERT).save_pretrained(tmp_path / "base")
    model, other = (tf.BertForSequenceClassification.from_pretrained(tmp_path / "base", dtype=dtype) for _ in "ab")
    expected, _ = train(apply_lora(model, modules_to_save=modules_to_save), TEXT, tmp_path / "adapter")
    assert ("classifier.lora_A.weight" in lora_state_dict(model)) == (modules_to_save == [])
    assert expected.dtype == dtype and all(tensor.dtype == torch.float32 for tensor in lora_state_dict(model).values())
    found = output_of(peft.PeftModel.from_pretrained(other, tmp_path / "adapter"), TEXT)
    torch.testing.assert_close(found, expected, atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)


def test_weights_with_lora_on_the_head_still_load():
    earlier = Mine(apply_lora(tf.BertForSequenceClassification(BERT), modules_to_save=[]))
    judge.stir(earlier.model)
    module = Mine(apply_lora(tf.BertForSequenceClassification(BERT)))
    module.load_state_dict(earlier.state_dict())
    judge.assert_identical(output_of(module.model.eval(), TEXT), output_of(earlier.model.eval(), TEXT))
    trained = ([name for name, p in one.named_parameters() if p.requires_grad] for one in (module, earlier))
    assert next(trained) == next(trained)


def test_what_an_export_would_lose_is_told_before_training(tmp_path, caplog):
    module = Mine(apply_lora(tf.BertModel(BERT)))
    module.head = nn.Linear(16, 2)
    runs.trainer(AdapterExport(tmp_path)).fit(module, runs.loader(TEXT))
    assert "head.weight is trained, but is no part of the exported model" in caplog.text
    with pytest.raises(UserError, match="Add targets in the backbone"):
        train(apply_lora(tf.BertForSequenceClassification(BERT), targets="classifier"), TEXT, tmp_path)
