"""A subclass's loss, beside a plain LightningModule around stock PEFT."""

import pytest
import torch
import torch.nn.functional as F
from lightning import LightningModule

from lightning_lora import LoRAModule
from lightning_lora.callbacks import LossScaling
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

ROWS = tiny.rows()
OTHER_ROWS = tiny.rows((9, 40), seed=1)


class Plain(LightningModule):
    def __init__(self, ours, loss_of):
        super().__init__()
        self.model, self.loss_of = judge.peft_twin(tiny.model(), ours.model).train(), loss_of

    def training_step(self, rows):
        return self.loss_of(self.model, rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def stirred(kind, **options):
    torch.manual_seed(0)
    module = kind(tiny.model(), **{"lr": 0} | options)
    judge.stir(module.model)
    return module


def first_step(module, *batches, callbacks=(), **options):
    watch = runs.Watch()
    runs.trainer(*callbacks, watch, max_steps=1, **options).fit(module, runs.loader(*batches))
    return watch


def token_losses(model, rows):
    """With their targets, and the index of their rows."""
    parts = []
    for index, (ids, labels) in enumerate(rows):
        losses = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="none")
        kept = labels[1:] != -100
        parts.append((losses[kept], labels[1:][kept], torch.full((int(kept.sum()),), index)))
    return map(torch.cat, zip(*parts, strict=True))


def penalty(model):
    return sum(p.square().sum() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("tokens", [1, 40, 4096])
@pytest.mark.parametrize(
    "function",
    [lambda loss, _: -3 * loss, lambda loss, _: loss.square(), lambda loss, model: loss.sqrt() + penalty(model) / 99],
    ids=["scaled", "squared", "penalised"],
)
def test_any_function_of_the_loss_has_the_right_gradient_in_any_number_of_passes(function, tokens):
    class Mine(LoRAModule):
        def training_step(self, batch, batch_idx):
            return function(super().training_step(batch, batch_idx), self.model)

    module = stirred(Mine, micro_batch_tokens=tokens)
    plain = Plain(module, lambda model, rows: function(judge.mean_loss(model, rows), model))
    judge.assert_same(first_step(module, tiny.padded(ROWS)).gradients[0], first_step(plain, ROWS).gradients[0])


@pytest.mark.parametrize("result", [lambda loss: 0 * loss, lambda loss: None], ids=["zero", "skipped"])
def test_a_loss_that_is_zeroed_or_dropped_trains_nothing(result):
    class Mine(LoRAModule):
        def training_step(self, batch, batch_idx):
            return result(super().training_step(batch, batch_idx))

    module = stirred(Mine, micro_batch_tokens=1, lr=0.1)
    before = runs.weights(module)
    first_step(module, tiny.padded(ROWS))
    judge.assert_identical(runs.weights(module), before)


def test_a_weighted_loss_is_right_in_fp16():
    class Mine(LoRAModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / 8

    module = stirred(Mine, micro_batch_tokens=1, dtype="float16")
    expected = first_step(Plain(module, lambda model, rows: judge.mean_loss(model, rows) / 8), ROWS)
    found = first_step(module, tiny.padded(ROWS), callbacks=[LossScaling(1024)])
    judge.assert_same(found.gradients[0], expected.gradients[0], 0.02)


class Weighted(LoRAModule):
    def compute_loss(self, scores):
        weights = (1 + scores.targets % 3) * scores.batch["weight"][scores.rows]
        return {"loss": -scores.log_probs * weights, "likelihood": scores.log_probs.exp()}


@pytest.mark.parametrize("tokens", [1, 4096])
def test_compute_loss_is_averaged_over_the_tokens_of_all_passes_and_batches(tokens):
    row_weights = torch.tensor([1.0, 0.0, 2.0, 0.5, 3.0, 1.5])

    def weighted(model, rows):
        losses, targets, index = token_losses(model, rows)
        return (losses * (1 + targets % 3) * row_weights[index]).mean()

    module = stirred(Weighted, micro_batch_tokens=tokens)
    plain = Plain(module, weighted)
    batches = [tiny.padded(ROWS) | {"weight": row_weights[:4]}, tiny.padded(OTHER_ROWS) | {"weight": row_weights[4:]}]
    found = first_step(module, *batches, accumulate_grad_batches=2)
    judge.assert_same(found.gradients[0], first_step(plain, ROWS + OTHER_ROWS).gradients[0])
    assert module.execution_path()["chunked_loss"] and module.execution_path()["layout"] == "packed"

    with torch.no_grad():
        losses, loss = next(token_losses(plain.model, ROWS + OTHER_ROWS)), weighted(plain.model, ROWS + OTHER_ROWS)
    expected = {"loss": float(loss), "likelihood": float((-losses).exp().mean())}
    assert {name: found.logged[0][f"train/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    (metrics,) = runs.trainer().validate(module, runs.loader(*batches), verbose=False)
    expected["perplexity"] = float(losses.mean().exp())
    assert {name: metrics[f"val/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda scores: -scores.log_probs.mean(), "one value for each supervised token"),
        (lambda scores: scores.log_probs.detach(), "has no gradient"),
        (lambda scores: {"nll": -scores.log_probs}, 'needs the key "loss"'),
    ],
)
def test_a_wrong_result_of_compute_loss_is_refused(loss_of, message):
    module = stirred(type("Mine", (LoRAModule,), {"compute_loss": staticmethod(loss_of)}))
    with pytest.raises(UserError, match=message):
        first_step(module, tiny.padded(ROWS))


def test_hooks_that_leave_out_super_change_nothing():
    names = "setup configure_model on_fit_start on_train_start on_train_batch_start on_before_backward on_train_end"
    hooks = {name: lambda *_, **__: None for name in names.split()}
    hooks["optimizer_step"] = lambda self, epoch, index, optimizer, closure: optimizer.step(closure=closure)
    batches = tiny.padded(ROWS), tiny.padded(OTHER_ROWS)
    found, expected = (
        first_step(stirred(kind), *batches, accumulate_grad_batches=2)
        for kind in (type("Mine", (LoRAModule,), hooks), LoRAModule)
    )
    judge.assert_identical(found.gradients, expected.gradients)
    assert found.series("train/loss") == expected.series("train/loss")


def test_an_optimizer_that_calls_its_closure_again_steps_as_on_a_plain_module():
    def lbfgs(self):
        return torch.optim.LBFGS([p for p in self.parameters() if p.requires_grad], lr=0.1, max_iter=3)

    hooks = {"configure_optimizers": lbfgs, "configure_callbacks": lambda _: []}  # LossScaling would refuse it
    module = stirred(type("Mine", (LoRAModule,), hooks), micro_batch_tokens=40)
    plain = type("Twin", (Plain,), {"configure_optimizers": lbfgs})(module, judge.mean_loss)
    found, expected = first_step(module, tiny.padded(ROWS)), first_step(plain, ROWS)
    assert len(found.gradients) == len(expected.gradients) == 3
    judge.assert_same(found.gradients[-1], expected.gradients[-1], 1e-3)


def test_a_compiled_module_has_the_same_gradients_and_stops_compiling():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    class Count(runs.Watch):
        def on_train_batch_end(self, *_):
            self.logged.append(len(graphs))

    batches = [tiny.padded(tiny.rows((9 + step, 20 + 3 * step, 7), seed=step)) for step in range(8)]
    eager, compiled = runs.Watch(), Count()
    runs.trainer(eager).fit(stirred(LoRAModule, micro_batch_tokens=40), runs.loader(*batches))
    torch.compiler.reset()
    module = torch.compile(stirred(LoRAModule, micro_batch_tokens=40), backend=backend)
    runs.trainer(compiled).fit(module, runs.loader(*batches))
    for found, expected in zip(compiled.gradients, eager.gradients, strict=True):
        judge.assert_same(found, expected, 1e-5)
    assert 0 < compiled.logged[1] == compiled.logged[-1]
