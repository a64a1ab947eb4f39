"""The PPO's networks for Procgen: a tiny network for a CPU, and the papers' IMPALA for a GPU."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import nn

from seedsched.envs.engines.libenv import ACTIONS, FRAME
from seedsched.networks import PaperImpalaCNN, orthogonal
from seedsched.suite.ppo import Network, PPOSettings, Samples


def _patches(images: torch.Tensor, side: int) -> torch.Tensor:
    """Return each square patch as a vector. A dense layer on these is a convolution, but faster."""
    count, size, _, channels = images.shape
    across = size // side
    patches = images.reshape(count, across, side, across, side * channels).transpose(2, 3)
    return patches.flatten(3)


# Which of a frame's bytes the tiny network reads, in an order that makes each layer's input a view:
# every second pixel, in patches of 4 x 4 pixels, in groups of 2 x 2 patches.
_BYTE_INDICES = torch.arange(math.prod(FRAME)).view(1, *FRAME)
_TINY_BYTES = _patches(_patches(_BYTE_INDICES[:, ::2, ::2], 4), 2).numpy().ravel()


class Tiny(nn.Module):
    """`model: tiny`, arranged for speed. It sees every second pixel, enough for plain shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(4 * 4 * 3, 24)  # on each patch of pixels
        self.second = nn.Linear(2 * 2 * 24, 48)  # on each group of patches
        self.third = nn.Linear(4 * 4 * 48, 128)  # on all the groups
        self.heads = nn.Linear(128, ACTIONS + 1)
        for layer in (self.first, self.second, self.third):
            orthogonal(layer, 2**0.5)
        orthogonal(self.heads, 0.01)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patches = pixels.view(-1, 4 * 4 * 3).float()
        weight = self.first.weight / 255  # in place of dividing every pixel
        features = nn.functional.linear(patches, weight, self.first.bias).relu_()
        features = self.second(features.view(-1, 2 * 2 * 24)).relu_()
        features = self.third(features.view(-1, 4 * 4 * 48)).relu_()
        return self.heads(features)


class Impala(nn.Module):
    """`model: impala_paper` with its heads. On a GPU its convolutions are in bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = PaperImpalaCNN()
        self.policy = orthogonal(nn.Linear(self.encoder.features, ACTIONS), 0.01)
        self.value = orthogonal(nn.Linear(self.encoder.features, 1), 1.0)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # A CUDA graph would go on using the weights that autocast had cached.
        with torch.autocast("cuda", torch.bfloat16, enabled=pixels.is_cuda, cache_enabled=False):
            features = self.encoder(pixels).float()
        return torch.cat([self.policy(features), self.value(features)], 1)


class TorchNetwork(Network):
    """A torch model and its optimiser, as a `Network` for the PPO."""

    def __init__(self, model: nn.Module, ppo: PPOSettings) -> None:
        self.model = model
        self.ppo = ppo
        self.optimizer = torch.optim.Adam(model.parameters(), ppo.lr, eps=ppo.adam_eps, fused=True)

    def prepared(self, pixels: np.ndarray) -> np.ndarray:
        """Turn frames into the observations that the PPO stores and passes to the network."""
        return pixels.reshape(len(pixels), -1).take(_TINY_BYTES, axis=1)

    def _inputs(self, observations: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(observations)

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        with torch.set_grad_enabled(learning):
            self._output = self.model(self._inputs(observations))
        return self._output.detach().cpu().numpy()

    def descend(self, gradient: np.ndarray) -> None:
        self._output.backward(torch.from_numpy(gradient).to(self._output.device))
        self._apply_gradients()

    def _apply_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.ppo.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()


def papers_loss(
    output: torch.Tensor, samples: list[torch.Tensor], ppo: PPOSettings
) -> torch.Tensor:
    """Return PPO's loss with the value clipped as the policy is, which the PLR paper does."""
    actions, old_log_p, advantages, targets, old_values = samples
    log_p = output[:, :-1].log_softmax(1)
    values = output[:, -1]
    ratio = (log_p.gather(1, actions[:, None])[:, 0] - old_log_p).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - ppo.clip, 1 + ppo.clip) * advantages)
    clipped_values = old_values + (values - old_values).clamp(-ppo.clip, ppo.clip)
    value_error = torch.maximum((values - targets) ** 2, (clipped_values - targets) ** 2)
    entropy = -(log_p.exp() * log_p).sum(1)
    return (ppo.value_coeff * value_error - gain - ppo.entropy_coeff * entropy).mean()


class DeviceNetwork(TorchNetwork):
    """Keeps a rollout's frames on the model's device. The PPO's observations are their indices."""

    def __init__(self, model: nn.Module, ppo: PPOSettings) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        super().__init__(model.to(device, memory_format=torch.channels_last), ppo)
        shape = (ppo.rollout_steps + 1, ppo.lanes, *FRAME)
        self._frames = torch.zeros(shape, dtype=torch.uint8, device=device)  # a ring buffer
        self._step = 0  # the position of the latest frames in the ring
        self._latest = self._frames[0].clone()  # a CUDA graph reads its input at a fixed address
        self._graph = None
        if self._latest.is_cuda:
            self._record_graph()

    def _record_graph(self) -> None:
        """Record the forward pass, since launching each kernel takes longer than running it."""
        self._graph = torch.cuda.CUDAGraph()
        # Each network has its own stream. Graphs that are recorded on one stream share cuBLAS's
        # scratch memory, and would corrupt it when they are replayed side by side.
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            with torch.cuda.stream(self._stream):
                self.model(self._latest)  # cuDNN picks its algorithms, which a graph cannot record
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._latest_output = self.model(self._latest)

    def prepared(self, pixels: np.ndarray) -> np.ndarray:
        self._step = (self._step + 1) % len(self._frames)
        self._latest.copy_(torch.from_numpy(pixels))
        self._frames[self._step] = self._latest
        return self._step * len(pixels) + np.arange(len(pixels))

    def _inputs(self, observations: np.ndarray) -> torch.Tensor:
        frame_indices = torch.from_numpy(observations).to(self._frames.device)
        return self._frames.flatten(0, 1)[frame_indices]

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        """Unless `learning`, the observations must be the last that were prepared."""
        if learning or self._graph is None:
            return super().__call__(observations, learning)
        self._graph.replay()
        return self._latest_output.cpu().numpy()

    def learn(self, observations: np.ndarray, samples: Samples, orders: list[np.ndarray]) -> None:
        """Copy the samples to the device once, and then never wait for the device."""

        def on_device(array: np.ndarray) -> torch.Tensor:
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
            return torch.from_numpy(array).to(self._frames.device, dtype)

        if not len(orders[0]):  # robust_plr's first rollout has no replay to train on
            return
        frames = self._frames.flatten(0, 1)
        frame_indices = on_device(observations)
        columns = [on_device(column) for column in samples]
        for order in on_device(np.stack(orders)):
            for minibatch in order.split(self.ppo.minibatch_size):
                output = self.model(frames[frame_indices[minibatch]])
                papers_loss(output, [column[minibatch] for column in columns], self.ppo).backward()
                self._apply_gradients()


def build_network(model: str, ppo: PPOSettings, seed: int) -> TorchNetwork:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    if model == "tiny":
        return TorchNetwork(Tiny(), ppo)
    return DeviceNetwork(Impala(), ppo)
