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
    images = pixels
    if len(shape) == 4:  # a stack of frames goes into the channels
        images = images.permute(0, 2, 3, 1, 4).flatten(3)
    if dtype == torch.uint8:
        images = images / 255
    images = images.permute(0, 3, 1, 2)
    for layer in network.convolutions[::2]:
        images = torch.conv2d(images, layer.weight, layer.bias, layer.stride, layer.padding).relu()

    def with_gradients(output):
        return [output, *torch.autograd.grad(output.square().mean(), network.parameters())]

    ours = with_gradients(network(pixels))
    plain = with_gradients(network.dense(images.flatten(1)))
    for actual, expected in zip(ours, plain, strict=True):
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("frames", [2, 131], ids=["whole", "in slices"])
def test_the_small_model_learns_in_mixed_precision_too(frames):
    network = models.SmallCNN()
    with torch.autocast("cpu", torch.bfloat16):
        output = network(torch.randint(256, (frames, 64, 64, 3), dtype=torch.uint8))
    output.sum().backward()
    assert all(p.grad.any() for p in network.parameters())


def test_impoola_has_a_sixth_of_impalas_weights():
    def size(network):
        return sum(parameter.numel() for parameter in network.parameters())

    assert round(size(models.ImpalaCNN()) / size(models.ImpoolaCNN())) == 6


def test_all_of_impoolas_weights_learn():
    impoola = models.ImpoolaCNN()
    impoola(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)).sum().backward()
    assert all(p.grad.any() for p in impoola.parameters())
