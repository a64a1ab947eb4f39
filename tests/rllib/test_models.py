import pytest
import torch
from rllib_support import built, ppo
from support import config

from seedsched.rllib import with_curriculum
from seedsched.rllib.integration import models, scoring


@pytest.mark.parametrize("shape", [(64, 64, 3), (35, 42, 1), (7, 7, 3), (2, 64, 64, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_the_small_model_computes_the_convolutions_that_its_stored_weights_are_of(shape, dtype):
    network = models.SmallCNN(shape)
    pixels = torch.randint(256, (3, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)
    images = pixels.permute(0, 2, 3, 1, 4).flatten(3) if len(shape) == 4 else pixels
    images = (images / 255 if dtype == torch.uint8 else images).permute(0, 3, 1, 2)
    first = network.convolutions[0]

    features = torch.conv2d(images, first.weight, first.bias, first.stride)
    expected = network.dense(network.convolutions[1:](features).flatten(1))

    torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=1e-4)


def test_impoola_has_a_sixth_of_impalas_weights_and_all_of_them_learn():
    impala, impoola = models.ImpalaCNN(), models.ImpoolaCNN()
    sizes = [sum(p.numel() for p in network.parameters()) for network in (impala, impoola)]
    assert round(sizes[0] / sizes[1]) == 6
    impoola(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)).sum().backward()
    assert all(p.grad.any() for p in impoola.parameters())


@pytest.mark.parametrize("model_config", [{}, {"use_lstm": True, "max_seq_len": 8}], ids=str)
def test_values_are_computed_a_minibatch_at_a_time_and_are_the_same(monkeypatch, model_config):
    def watched(module, columns, rows):
        whole, stock, seen = module.compute_values(columns), module.compute_values, []
        module.compute_values = lambda part: seen.append(part["rewards"].numel()) or stock(part)
        values = sliced(module, columns, rows)
        del module.compute_values
        torch.testing.assert_close(values, whole, atol=1e-4, rtol=1e-4)
        sizes.extend(seen)
        return values

    sliced, sizes = scoring._values, []
    monkeypatch.setattr(scoring, "_values", watched)
    base = ppo(batch=360, num_epochs=1).rl_module(model_config=model_config)
    with built(with_curriculum(base, config(4, game="starpilot"), model="tiny")) as algorithm:
        algorithm.train()
    assert max(sizes) == 40 < sum(sizes)
