import pytest
import torch


def check_eight_bit(name, device):
    """Three steps, on tensors both above and below the size from which their state is kept in 8 bits."""
    from bitsandbytes import optim

    from lightning_lora._training import adamw_8bit as eight_bit

    def train(kind):
        generator = torch.Generator().manual_seed(0)
        sizes = (64, 8192, 131072, 16)
        weights = [torch.nn.Parameter(torch.randn(size, generator=generator).to(device)) for size in sizes]
        optimizer = kind(weights, lr=1e-2, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda: sum(weight.sin().sum() for weight in weights[:-1]).backward())
        return [weight.detach().cpu() for weight in weights]

    torch.testing.assert_close(train(getattr(eight_bit, name)), train(getattr(optim, name)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit"])
def test_the_8_bit_optimizers_equal_those_of_bitsandbytes_and_do_not_wait_for_each_parameter(name, monkeypatch):
    from bitsandbytes.optim import optimizer

    waits = []
    monkeypatch.setattr(optimizer, "sync_gpu", waits.append)
    check_eight_bit(name, "cpu")
    assert 9 <= len(waits) <= 12  # all of them bitsandbytes' own: three parameters in three steps
