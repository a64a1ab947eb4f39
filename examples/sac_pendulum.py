"""SAC with a replay buffer and a tuned entropy coefficient, resumed exactly.

python examples/sac_pendulum.py --out runs/sac --iterations 50

A level is a reset seed of Pendulum. frontier needs only returns, so it suits any learner.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn

import seedsched
from seedsched.envs import LevelEnv
from seedsched.repro.determinism import make_deterministic
from seedsched.repro.generators import seed_generators

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--iterations", type=int, default=50)
parser.add_argument("--steps", type=int, default=300, help="environment steps in one iteration")
args = parser.parse_args()
GAMMA, TAU, BATCH, CAPACITY, TARGET_ENTROPY = 0.99, 0.005, 128, 50_000, -1.0

make_deterministic(threads=1)
seed_generators(0)

pool = {"env_name": "Pendulum-v1", "num_levels": 20}
run = seedsched.Scheduler(seedsched.Config(levels=[pool], strategy="frontier"))
env = LevelEnv(run.worker(0))
log = seedsched.RunLog(args.out, run, start_again=True)


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
targets, entropy = copy.deepcopy(critics), nn.ParameterDict({"log_alpha": torch.zeros(())})
learned = nn.ModuleDict({"actor": actor, "critics": critics, "entropy": entropy})
optimizers = {
    name: torch.optim.Adam(module.parameters(), lr=1e-3) for name, module in learned.items()
}


def act(observation):
    mean, log_std = actor(observation).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    raw = normal.rsample()
    return raw.tanh(), normal.log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()


def lowest_q(networks, observation, action):
    return torch.min(*(network(torch.cat([observation, action], -1)) for network in networks))


def descend(name, loss):
    optimizers[name].zero_grad()
    loss.mean().backward()
    optimizers[name].step()


def learn(rows):
    observation, action, reward, following, terminal = rows.split([3, 1, 1, 3, 1], -1)
    alpha = entropy["log_alpha"].exp().detach()
    with torch.no_grad():
        next_action, log_prob = act(following)
        soft_value = lowest_q(targets, following, next_action) - alpha * log_prob
    goal = reward + GAMMA * (1 - terminal) * soft_value
    descend("critics", sum((q(torch.cat([observation, action], -1)) - goal) ** 2 for q in critics))
    action, log_prob = act(observation)
    descend("actor", alpha * log_prob - lowest_q(critics, observation, action))
    descend("entropy", -entropy["log_alpha"] * (log_prob.detach() + TARGET_ENTROPY))
    for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
        target.data.lerp_(source.data, TAU)


parts = {"run": run, "env": env, "learned": learned, "targets": targets, **optimizers}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=False)  # the episode's actions are NumPy arrays
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    seedsched.set_generator_state(saved["generators"])
    observation, buffer, stored = saved["loop"]
else:
    observation, buffer, stored = torch.as_tensor(env.reset()[0]), torch.zeros(CAPACITY, 9), 0

while run.round < args.iterations:
    for _ in range(args.steps):
        action = act(observation)[0].detach()
        following, reward, terminated, truncated, _ = env.step(2 * action.numpy())
        buffer[stored % CAPACITY] = torch.tensor(
            [*observation, *action, reward, *following, terminated]
        )
        stored += 1
        observation = torch.as_tensor(env.reset()[0] if terminated or truncated else following)
        if stored >= BATCH:
            learn(buffer[torch.randint(min(stored, CAPACITY), (BATCH,))])

    hashed = {"observations": buffer, "weights": [learned, targets], "optimizer": optimizers}
    log.advance(stored, fingerprints=hashed)
    saved = {name: part.state_dict() for name, part in parts.items()}
    saved |= {"generators": seedsched.generator_state(), "loop": (observation, buffer, stored)}
    torch.save(saved, args.out / "draft.pt")
    (args.out / "draft.pt").replace(checkpoint)
    alpha = entropy["log_alpha"].exp().item()
    print(f"iteration {run.round}: train return {run.status().train_return}, alpha {alpha:.3f}")
