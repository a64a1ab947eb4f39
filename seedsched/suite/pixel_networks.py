"""The PPO's networks for Procgen: a tiny one for a CPU, and the papers' for a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from seedsched.envs.engines.libenv import ACTIONS, FRAME
from seedsched.networks import PaperImpalaCNN, orthogonal
from seedsched.suite.ppo import Network, PPOSettings, Samples


def _patches(images: torch.Tensor, side: int) -> torch.Tensor:
    """Return each square patch as one vector. A dense layer on it is a convolution, but faster."""
    count, size, _, depth = images.shape
    tiles = images.reshape(count, size // side, side, size // side, side * depth).transpose(2, 3)
    return tiles.flatten(3)


# Which of a frame's bytes the tiny network reads, in an order that makes each layer's input a view.
_PLACES = torch.arange(64 * 64 * 3).view(1, *FRAME)
_READ = _patches(_patches(_PLACES[:, ::2, ::2], 4), 2).numpy().ravel()


class Tiny(nn.Module):
    """`model: tiny`, arranged for speed. It sees every second pixel, enough for plain shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(48, 24), nn.Linear(4 * 24, 48)
        self.third, self.heads = nn.Linear(16 * 48, 128), nn.Linear(128, ACTIONS + 1)
        for layer in self.children():
            orthogonal(layer, 0.01 if layer is self.heads else 2**0.5)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        tiles, weight = pixels.view(-1, 48).float(), self.first.weight / 255
        features = nn.functional.linear(tiles, weight, self.first.bias).relu_()
        features = self.second(features.view(-1, 4 * 24)).relu_()
        return self.heads(self.third(features.view(-1, 16 * 48)).relu_())


class Impala(nn.Module):
    """`model: impala_paper` with its heads. On a GPU its convolutions are in bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = PaperImpalaCNN()
        self.policy = orthogonal(nn.Linear(self.encoder.features, ACTIONS), 0.01)
        self.value = orthogonal(nn.Linear(self.encoder.features, 1), 1.0)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # A CUDA graph would go on using the weights that autocast had cached.
        with torch.autocast("cuda", torch.bfloat16, pixels.is_cuda, cache_enabled=False):
            features = self.encoder(pixels).float()
        return torch.cat([self.policy(features), self.value(features)], 1)


class TorchNetwork(Network):
    """A model with its optimiser, as the PPO takes it."""

    def __init__(self, model: nn.Module, ppo: PPOSettings) -> None:
        self.model, self.ppo = model, ppo
        self.optimizer = torch.optim.Adam(model.parameters(), ppo.lr, eps=ppo.adam_eps, fused=True)

    def prepared(self, pixels: np.ndarray) -> np.ndarray:
        """Return what the PPO is to keep of these frames, and call the network with."""
        return pixels.reshape(len(pixels), -1).take(_READ, axis=1)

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
    log_p, values = output[:, :-1].log_softmax(1), output[:, -1]
    ratio = (log_p.gather(1, actions[:, None])[:, 0] - old_log_p).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - ppo.clip, 1 + ppo.clip) * advantages)
    clipped = old_values + (values - old_values).clamp(-ppo.clip, ppo.clip)
    error = torch.maximum((values - targets) ** 2, (clipped - targets) ** 2)
    entropy = -(log_p.exp() * log_p).sum(1)
    return (ppo.value_coeff * error - gain - ppo.entropy_coeff * entropy).mean()


class DeviceNetwork(TorchNetwork):
    """Keeps a rollout's frames on the model's device. The PPO gets only their places there."""

    def __init__(self, model: nn.Module, ppo: PPOSettings) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        super().__init__(model.to(device, memory_format=torch.channels_last), ppo)
        shape = (ppo.rollout_steps + 1, ppo.lanes, *FRAME)
        self._frames, self._step = torch.zeros(shape, dtype=torch.uint8, device=device), 0
        self._latest, self._graph = self._frames[0].clone(), None
        if self._latest.is_cuda:  # launching each kernel would take longer than running it
            # Graphs that are recorded on one stream share cuBLAS's scratch memory, and would
            # overwrite each other's when they are replayed side by side.
            self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.no_grad():
                with torch.cuda.stream(self._stream):
                    model(self._latest)  # cuDNN chooses its algorithms, which a graph cannot record
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._latest_output = model(self._latest)

    def prepared(self, pixels: np.ndarray) -> np.ndarray:
        self._step = (self._step + 1) % len(self._frames)
        self._frames[self._step] = self._latest.copy_(torch.from_numpy(pixels))
        return self._step * len(pixels) + np.arange(len(pixels))

    def _inputs(self, observations: np.ndarray) -> torch.Tensor:
        return self._frames.flatten(0, 1)[torch.from_numpy(observations).to(self._frames.device)]

    def __call__(self, observations: np.ndarray, learning: bool = False) -> np.ndarray:
        """Unless `learning`, the observations must be the last that were prepared."""
        if learning or self._graph is None:
            return super().__call__(observations, learning)
        self._graph.replay()
        return self._latest_output.cpu().numpy()

    def learn(self, seen: np.ndarray, samples: Samples, orders: list[np.ndarray]) -> None:
        """Copy the samples to the device once, and then wait for none of its results."""

        def on_device(array: np.ndarray) -> torch.Tensor:
            kind = torch.float32 if array.dtype.kind == "f" else torch.int64
            return torch.from_numpy(array).to(self._frames.device, kind)

        if not len(orders[0]):  # robust_plr's first rollout has no replay to train on
            return
        frames, places = self._frames.flatten(0, 1), on_device(seen)
        columns = [on_device(column) for column in samples]
        for order in on_device(np.stack(orders)):
            for chosen in order.split(self.ppo.minibatch_size):
                output = self.model(frames[places[chosen]])
                papers_loss(output, [column[chosen] for column in columns], self.ppo).backward()
                self._apply_gradients()


def build_network(model: str, ppo: PPOSettings, seed: int) -> TorchNetwork:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return TorchNetwork(Tiny(), ppo) if model == "tiny" else DeviceNetwork(Impala(), ppo)
