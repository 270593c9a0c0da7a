"""Quiet Trainers, and a callback that watches them."""

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback
from torch.utils.data import DataLoader

from tests import judge


def trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    quiet["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    limit = {} if "max_steps" in options else {"max_epochs": 1}
    return Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", "devices": 1} | quiet | limit | options)


def loader(*batches):
    return DataLoader(list(batches), batch_size=None)


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


class Watch(Callback):
    """What each optimizer step was given, and what was logged for it."""

    def __init__(self):
        self.gradients, self.rates, self.logged, self.validations = [], [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = judge.adapter_parameters(getattr(module, "model", module))
        self.gradients.append({name: p.grad.clone() for name, p in named.items() if p.grad is not None})
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, *_):
        if len(self.logged) < len(self.rates):
            self.logged.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.validations.append((trainer.global_step, float(trainer.callback_metrics["val/loss"])))

    def series(self, name):
        return [step[name] for step in self.logged]


def at_train_start(action):
    """Hooks on the model also see the check of its gradients, which comes before that."""
    return LambdaCallback(on_train_start=lambda *_: action())
