"""PPO on Procgen with a curriculum, in one file, with exact resume.

python examples/ppo_procgen.py --out runs/ppo --iterations 100

Stop it at any time and run it again: it continues, and ends with the same weights.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import seedsched
from seedsched.envs import ProcgenVectorEnv
from seedsched.repro.determinism import make_deterministic
from seedsched.repro.generators import seed_generators

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--iterations", type=int, default=100)
parser.add_argument("--game", default="starpilot")
parser.add_argument("--lanes", type=int, default=32)
parser.add_argument("--steps", type=int, default=128)
parser.add_argument("--strategy", default="frontier", help="plr also uses the scores")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
GAMMA, LAMBDA, CLIP, EPOCHS, MINIBATCHES = 0.999, 0.95, 0.2, 2, 8

make_deterministic(threads=1)
seed_generators(args.seed)

# The curriculum. For a daemon, open the run with seedsched.Client(address).open_run(name, config).
pool = {"env_name": args.game, "distribution_mode": "easy", "num_levels": 200}
config = seedsched.Config(levels=[pool], strategy=args.strategy, seed=args.seed)
run = seedsched.Scheduler(config)
worker = run.worker(0, lanes=args.lanes)
envs = ProcgenVectorEnv(worker, use_backgrounds=False, terminate_on_time_limit=True)
scorer = seedsched.RolloutScorer(run, gamma=GAMMA, gae_lambda=LAMBDA)
log = seedsched.FingerprintLog(args.out, config.to_dict())

network = nn.Sequential(
    *(nn.Conv2d(3, 16, 4, 4), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
    *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU()),
    nn.Linear(256, 15 + 1),  # the logits, then the value
)
optimizer = torch.optim.Adam(network.parameters(), lr=5e-4, eps=1e-5)


def forward(pixels):
    output = network(pixels.permute(0, 3, 1, 2) / 255)
    return torch.distributions.Categorical(logits=output[:, :-1]), output[:, -1]


# Everything with state. The run comes first: loading it lets its worker rejoin.
parts = {"run": run, "envs": envs, "scorer": scorer, "network": network, "optimizer": optimizer}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    seedsched.set_generator_state(saved["generators"])
    first, observation, ticket, resetting = saved["loop"]
else:
    pixels, info = envs.reset()
    observation, ticket = torch.as_tensor(pixels), torch.as_tensor(info["ticket"])
    first, resetting = 1, torch.zeros(args.lanes, dtype=torch.bool)

for iteration in range(first, args.iterations + 1):
    # Play. The step after an episode's end only starts the next level, so it is not trained on.
    rows = []
    with worker.rollout(), torch.no_grad():
        for _ in range(args.steps):
            policy, value = forward(observation)
            action = policy.sample()
            pixels, reward, done, _, info = envs.step(action.numpy())
            reward, done = torch.as_tensor(reward).float(), torch.as_tensor(done)
            rows.append(
                (
                    observation,
                    action,
                    policy.log_prob(action),
                    value,
                    reward,
                    done,
                    ticket,
                    ~resetting,
                )
            )
            observation, ticket, resetting = (
                torch.as_tensor(pixels),
                torch.as_tensor(info["ticket"]),
                done,
            )
        last_value = forward(observation)[1]
    observations, actions, log_probs, values, rewards, dones, tickets, real = map(
        torch.stack, zip(*rows, strict=True)
    )

    # Tell the curriculum how much there was to learn, and begin its next round.
    scorer.report(
        tickets=tickets, dones=dones, rewards=rewards, values=values, last_values=last_value
    )
    episodes = run.advance(episodes=True).episodes

    # Learn.
    advantages, running, ahead = torch.zeros_like(values), 0, last_value
    for t in reversed(range(args.steps)):
        running = rewards[t] - values[t] + GAMMA * ~dones[t] * (ahead + LAMBDA * running)
        advantages[t], ahead = running, values[t]
    batch = [
        column[real]
        for column in (observations, actions, log_probs, advantages, advantages + values)
    ]
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            pixels, action, old_log_prob, advantage, target = (column[chosen] for column in batch)
            policy, value = forward(pixels)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = (0.25 * (value - target) ** 2 - gain - 0.01 * policy.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()

    # Record. Renaming a finished file keeps the old checkpoint if the process dies meanwhile.
    levels = [episode.level for episode in episodes]
    log.log(
        iteration,
        levels=levels,
        observations=observations,
        actions=actions,
        weights=network,
        optimizer=optimizer,
    )
    saved = {name: part.state_dict() for name, part in parts.items()}
    saved |= {
        "generators": seedsched.generator_state(),
        "loop": (iteration + 1, observation, ticket, resetting),
    }
    torch.save(saved, args.out / "draft.pt")
    (args.out / "draft.pt").replace(checkpoint)
    mean = f"{np.mean([e.episode_return for e in episodes]):.2f}" if episodes else "-"
    print(f"iteration {iteration}: {len(episodes)} episodes, mean return {mean}")
