"""PPO on Procgen with a curriculum, in one file, with exact resume and evaluation.

python examples/ppo_procgen.py --out runs/ppo --iterations 100

Stop it at any time and run it again: it continues, and ends with the same weights.
`seedsched report runs/ppo` shows what it did.
"""

import argparse
from pathlib import Path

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
parser.add_argument("--episodes", type=int, default=100, help="of the last evaluation")
args = parser.parse_args()
GAMMA, LAMBDA, CLIP, EPOCHS, MINIBATCHES = 0.999, 0.95, 0.2, 2, 8
OPTIONS = {"use_backgrounds": False}

make_deterministic(threads=1)
seed_generators(args.seed)

# The curriculum. For a daemon, open the run with seedsched.Client(address).open_run(name, config).
pool = {"env_name": args.game, "distribution_mode": "easy", "num_levels": 200}
run = seedsched.Scheduler(seedsched.Config(levels=[pool], strategy=args.strategy, seed=args.seed))
envs = ProcgenVectorEnv(run.worker(0, args.lanes), autoreset_mode="same_step", **OPTIONS)
log = seedsched.RunLog(args.out, run, start_again=True)  # if it stopped before its first checkpoint

network = nn.Sequential(
    *(nn.Conv2d(3, 16, 4, 4), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
    *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU()),
    nn.Linear(256, 15 + 1),  # the logits, then the value
)
optimizer = torch.optim.Adam(network.parameters(), lr=5e-4, eps=1e-5)


def forward(pixels):
    output = network(torch.as_tensor(pixels).permute(0, 3, 1, 2) / 255)
    return torch.distributions.Categorical(logits=output[:, :-1]), output[:, -1]


# Everything with state. The run comes first: loading it lets its worker rejoin.
parts = {"run": run, "envs": envs, "network": network, "optimizer": optimizer}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    seedsched.set_generator_state(saved["generators"])
    pixels = saved["pixels"]
else:
    pixels, _ = envs.reset()

while run.round < args.iterations:
    # Play.
    rows = []
    with envs.worker.rollout(), torch.no_grad():
        for _ in range(args.steps):
            policy, value = forward(pixels)
            action = policy.sample()
            row = [pixels, action, policy.log_prob(action), value]
            pixels, reward, terminated, truncated, _ = envs.step(action.numpy())
            rows.append(map(torch.as_tensor, [*row, reward, terminated | truncated]))
        last_value = forward(pixels)[1]
    *batch, values, rewards, dones = map(torch.stack, zip(*rows, strict=True))
    envs.report_values(values, last_value, gamma=GAMMA, gae_lambda=LAMBDA, rewards="raw")

    # Learn.
    advantages, running, ahead = torch.zeros_like(values), 0, last_value
    for t in reversed(range(args.steps)):
        running = rewards[t] - values[t] + GAMMA * ~dones[t] * (ahead + LAMBDA * running)
        advantages[t], ahead = running, values[t]
    batch = [column.flatten(0, 1) for column in (*batch, advantages, advantages + values)]
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            frames, action, old_log_prob, advantage, target = (column[chosen] for column in batch)
            policy, value = forward(frames)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = (0.25 * (value - target) ** 2 - gain - 0.01 * policy.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()

    # End the round and save. Renaming keeps the old checkpoint if the process dies meanwhile.
    hashed = {"observations": batch[0], "weights": network, "optimizer": optimizer}
    log.advance(fingerprints=hashed)
    saved = {name: part.state_dict() for name, part in parts.items()}
    saved |= {"generators": seedsched.generator_state(), "pixels": torch.as_tensor(pixels)}
    torch.save(saved, args.out / "draft.pt")
    (args.out / "draft.pt").replace(checkpoint)
    print(f"iteration {run.round}: train return {run.status().train_return}")

result = seedsched.evaluate(
    lambda frames: forward(frames)[0].sample(), args.episodes, config=run.config
)
log.evaluation(result)
print(f"held-out return {result.mean:.2f}")
