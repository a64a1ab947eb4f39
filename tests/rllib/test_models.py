import pytest
import torch

from seedsched.rllib import models


@pytest.mark.parametrize("shape", [(64, 64, 3), (35, 42, 1), (7, 7, 3), (2, 64, 64, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("frames", [3, 131], ids=["whole", "in slices"])
def test_the_small_model_computes_plain_convolutions(shape, dtype, frames):
    torch.manual_seed(0)
    network = models.SmallCNN(shape)
    pixels = torch.randint(256, (frames, *shape)).to(dtype)
    images = pixels.permute(0, 2, 3, 1, 4).flatten(3) if len(shape) == 4 else pixels
    images = (images / 255 if dtype == torch.uint8 else images).permute(0, 3, 1, 2)
    for layer in network.convolutions[::2]:
        images = torch.conv2d(images, layer.weight, layer.bias, layer.stride, layer.padding).relu()
    outputs = network(pixels), network.dense(images.flatten(1))

    ours, expected = (
        [output, *torch.autograd.grad(output.square().mean(), network.parameters())]
        for output in outputs
    )
    for found, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=1e-4 * wanted.abs().max().item(), rtol=0)


@pytest.mark.parametrize("frames", [2, 131], ids=["whole", "in slices"])
def test_the_small_model_learns_in_mixed_precision_too(frames):
    network = models.SmallCNN()
    with torch.autocast("cpu", torch.bfloat16):
        output = network(torch.randint(256, (frames, 64, 64, 3), dtype=torch.uint8))
    output.sum().backward()
    assert all(p.grad.any() for p in network.parameters())


def test_impoola_has_a_sixth_of_impalas_weights_and_all_of_them_learn():
    impala, impoola = models.ImpalaCNN(), models.ImpoolaCNN()
    sizes = [sum(p.numel() for p in network.parameters()) for network in (impala, impoola)]
    assert round(sizes[0] / sizes[1]) == 6
    impoola(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)).sum().backward()
    assert all(p.grad.any() for p in impoola.parameters())
