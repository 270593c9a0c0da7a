"""Tiny runs with each kind of tokenizer, and llama.cpp's view of their files."""

import functools
import io
import shutil
import unicodedata
from pathlib import Path

import gguf
import peft
import pytest
import sentencepiece
import torch
import transformers
import trl
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_REGEX

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._export.gguf.compare_text import _AWKWARD
from lightning_lora._export.gguf.server import EXACT, serving
from lightning_lora.callbacks import AdapterExport
from tests import exports, judge, runs, tiny

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("llama-quantize")), reason="llama.cpp is not on the PATH"
)
CONVERTER = Path(__file__).with_name("stand_in_converter.py")
IDS = tiny.rows([20])[0][0].tolist()
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in exports.CAPITALS.items()]
_START_ALIKE = ("scale", "scalar", ".D", "expert_bias", "feed_forward.gate.weight")  # in which a fault would not show
_CORPUS = [*_AWKWARD * 3, *Path(tiny.__file__).read_text().splitlines()]
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
)
PATTERNS = {
    "llama-bpe": TikTokenConverter().pattern,
    "dbrx": TikTokenConverter().pattern,
    "qwen2": PRETOKENIZE_REGEX,
    "qwen35": QWEN3_5_REGEX,
    "harmony": _CASED.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?") + r"|\p{N}{1,3}" + _TAIL,
    "tekken": _CASED.replace("ENDING", "") + r"|\p{N}" + _TAIL,
    "gpt-4o": _CASED.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?") + r"|\p{N}{1,3}" + _TAIL,
    "unknown": r"\w+|\W",
}


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def byte_level(kind, markers=(), bos=None, eos="<|stop|>", chat_template=None):
    """Its merges are learned on whole lines, so that any other way of splitting gives other tokens."""
    backend = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken", "harmony")))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    # llama.cpp splits gpt-oss's words at combining marks, which its real vocabulary hides in Latin scripts.
    corpus = [unicodedata.normalize("NFC", line) for line in _CORPUS] if kind == "harmony" else _CORPUS
    backend.train_from_iterator(corpus, trainer)
    if kind in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"), as_bytes]
    else:
        steps = [pre_tokenizers.Digits(True)] * (kind == "smollm") + [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.add_special_tokens([*filter(None, (bos, eos)), *markers])
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=chat_template
    )


def sentencepiece_tokenizer(cls, markers, chat_template, **options):
    pieces, scores = _pieces()
    merges = generate_merges(pieces, scores)
    tokenizer = cls(vocab=dict(pieces), merges=merges, add_bos_token=True, chat_template=chat_template, **options)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    return tokenizer


@functools.cache
def _pieces():
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    pieces = {model.id_to_piece(number): number for number in range(len(model))}
    return pieces, {piece: model.get_score(number) for piece, number in pieces.items()}


def tokenizer(name):
    """Of the kind that the real model has, with its real template."""
    llama, chatml = transformers.LlamaTokenizer, ("<|im_start|>",)
    if name == "llama3":
        markers = ("<|start_header_id|>", "<|end_header_id|>")
        return byte_level("llama-bpe", markers, "<|begin_of_text|>", "<|eot_id|>", template("llama3_2"))
    if name in ("qwen2_5", "qwen3"):
        return byte_level("qwen2", chatml, eos="<|im_end|>", chat_template=template(name))
    if name == "smollm3":
        return byte_level("llama-bpe", chatml, eos="<|im_end|>", chat_template=template(name))
    if name == "qwen3_5":
        return byte_level("qwen35", chatml, eos="<|im_end|>", chat_template=template("qwen3_5_nothink"))
    if name == "lfm2":
        return byte_level("dbrx", chatml, "<|startoftext|>", "<|im_end|>", template(name))
    if name == "gpt_oss":
        markers = [f"<|{marker}|>" for marker in ("start", "end", "message", "channel", "call", "constrain")]
        return byte_level("harmony", markers, eos="<|return|>", chat_template=template("gptoss"))
    if name == "gemma4":
        markers = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
        return sentencepiece_tokenizer(transformers.GemmaTokenizer, markers, template(name))
    if name == "mistral":
        return sentencepiece_tokenizer(llama, ["[INST]", "[/INST]"], template("mistral_v3"))
    if name == "gemma3":
        markers = ["<start_of_turn>", "<end_of_turn>"]
        return sentencepiece_tokenizer(transformers.GemmaTokenizer, markers, template("gemma3"))
    markers = [AddedToken(f"<|{role}|>", rstrip=True, special=True) for role in ("system", "user", "assistant", "end")]
    return sentencepiece_tokenizer(llama, markers, template("phi3_5"), eos_token="<|endoftext|>", legacy=True)


def train(folder, name="llama", config=None, tokens=None, data=None, rows=ROWS, steps=1, stir=True, **options):
    """The adapter's folder. Its base is beside it."""
    tokens = tokens or tiny.tokenizer()
    sizes = {"vocab_size": len(tokens) + 4, "eos_token_id": tokens.eos_token_id} | (config or {})
    if name == "gemma3_vision":
        sizes = {"text_config": tiny.CONFIGS[name][1]["text_config"] | sizes}
    if name == "gemma4":
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    model = tiny.model(name, **sizes)
    for key, parameter in model.state_dict().items():
        if "norm" in key or key.endswith(_START_ALIKE):
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(key)))
        if name == "gemma4" and "k_norm" in key:  # its attention has no other scale, and would magnify GELU's rounding
            parameter.data *= len(parameter) ** -0.5
    model.save_pretrained(folder / "base")
    tokens.save_pretrained(folder / "base")
    module = LoRAModule(folder / "base", **{"lr": 1e-2, "dtype": "float32", "rank": 4, "train_tokens": None} | options)
    if stir:
        judge.stir(module.model)
    data = InstructionDataModule(rows, val_fraction=0, **data or {})
    runs.trainer(AdapterExport(folder / "adapter"), max_steps=steps).fit(module, data)
    return folder / "adapter"


@torch.no_grad()
def error_against(model, *flags):
    """The largest difference in log-probability between a torch model and llama-server with these flags."""
    top = model(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1).topk(12)
    with serving([*map(str, flags), *EXACT], context=512) as server:
        return float((server.log_probs(IDS, top.indices.tolist(), server.tokenize("a")[-1]) - top.values).abs().max())


def by_peft(adapter):
    return peft.PeftModel.from_pretrained(exports.load(adapter.parent / "base"), adapter).eval()


def rewritten(file, target, metadata=(), change=lambda name, values: values):
    """A copy through the gguf package alone. A key or a tensor that is set to None is left out."""
    reader, metadata = gguf.GGUFReader(file), dict(metadata)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        value = metadata.get(key, field.contents())
        if not key.startswith(("GGUF.", "general.architecture")) and value is not None:
            writer.add_key_value(key, value, *field.types[:2])
    for tensor in reader.tensors:
        if (values := change(tensor.name, tensor.data)) is not None:
            writer.add_tensor(tensor.name, values, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def failures(result):
    return {check["name"]: check["detail"] for check in result["checks"] if check["passed"] is False}
