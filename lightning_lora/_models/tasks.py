"""What a transformers model is for: its task in PEFT's words, and the head that it has for that task."""

from torch import nn
from transformers import PreTrainedModel

from lightning_lora._models.structure import plain_path
from lightning_lora._system.transformers_internals import is_remote_code

CAUSAL_LM = "CAUSAL_LM"
_BY_SUFFIX = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
OTHER_TASKS = (*_BY_SUFFIX.values(), "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_PRETRAINED_HEADS = ("MaskedLM", "LMHead", "PreTraining")


def stock_class(model: nn.Module) -> type[PreTrainedModel] | None:
    """The class in transformers, or in a model's remote code, that `model` is or derives from."""
    for cls in type(model).__mro__:
        if cls.__module__.startswith("transformers.") or is_remote_code(cls):
            is_abstract = cls.__name__.endswith("PreTrainedModel")
            return cls if issubclass(cls, PreTrainedModel) and not is_abstract else None
    return None


def task_type(model: nn.Module) -> str | None:
    """None gets PEFT's plain wrapper, which passes on any inputs. Its wrappers for tasks all pass `input_ids`."""
    if not isinstance(model, PreTrainedModel):
        return None
    if model.can_generate() and not model.config.is_encoder_decoder:
        return CAUSAL_LM
    if model.main_input_name != "input_ids" or (cls := stock_class(model)) is None:
        return None
    if model.can_generate():
        return "SEQ_2_SEQ_LM"
    if cls.forward is not type(model).forward:  # a subclass may take other inputs
        return None
    if cls.__name__.endswith("Model") and "For" not in cls.__name__ and not _has_pretrained_head(cls):
        return "FEATURE_EXTRACTION" if model.config.get_text_config() is model.config else None
    return next((task for suffix, task in _BY_SUFFIX.items() if cls.__name__.endswith(suffix)), None)


def task_heads(model: nn.Module) -> list[str]:
    """The paths of what a task's class adds to its backbone. Those weights are new each time the base is loaded."""
    if not isinstance(model, PreTrainedModel):
        inner = ((name, path) for name, child in model.named_children() for path in task_heads(child))
        return [*(plain_path(f"{name}.{path}") for name, path in inner), *_beside_backbone(model)]
    cls = stock_class(model)
    if model.can_generate() or (cls is not None and ("For" not in cls.__name__ or _has_pretrained_head(cls))):
        return []
    children = {name: child for name, child in model.named_children() if _size(child)}
    backbone = [child for child in children.values() if any(isinstance(m, PreTrainedModel) for m in child.modules())]
    if not backbone and cls is None:
        return []
    backbone = backbone or [max(children.values(), key=_size)]
    pretrained = {parameter for child in backbone for parameter in child.parameters()}
    return [name for name, child in children.items() if pretrained.isdisjoint(child.parameters())]


def pretraining_heads(model: nn.Module) -> list[str]:
    """Those of a masked language model and its like. A base's files may or may not hold them."""
    if not isinstance(model, PreTrainedModel) or model.can_generate() or not _has_pretrained_head(type(model)):
        return []
    shared = set(model.base_model.parameters())
    return [name for name, child in model.named_children() if not shared.issuperset(child.parameters())]


def _beside_backbone(model: nn.Module) -> list[str]:
    """The small modules that a plain torch model has beside a transformers one. A large one is another backbone."""
    children = {name: child for name, child in model.named_children() if _size(child)}
    backbones = [child for child in children.values() if any(isinstance(m, PreTrainedModel) for m in child.modules())]
    pretrained = {parameter for child in backbones for parameter in child.parameters()}
    limit = sum(parameter.numel() for parameter in pretrained) / 2
    return [name for name, one in children.items() if _size(one) < limit and pretrained.isdisjoint(one.parameters())]


def _has_pretrained_head(cls: type) -> bool:
    return any(word in cls.__name__ for word in _PRETRAINED_HEADS)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
