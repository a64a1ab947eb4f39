"""Several ranks share one curriculum under DistributedDataParallel, and resume exactly.

torchrun --nproc-per-node 2 examples/ddp_cartpole.py --out runs/ddp --iterations 100

The learner is a bare actor-critic. Stop it at any time and run it again: it continues.
"""

import argparse
import contextlib
from pathlib import Path

import torch
from torch import distributed, nn

import seedsched
from seedsched.envs import LevelVectorEnv
from seedsched.repro.determinism import make_deterministic
from seedsched.repro.generators import seed_generators

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--iterations", type=int, default=100)
parser.add_argument("--strategy", default="frontier")
parser.add_argument("--address", help="a daemon that all ranks reach; by default rank 0 starts one")
parser.add_argument("--init-method", default="env://", help="how the ranks meet, without torchrun")
args = parser.parse_args()
GAMMA, LANES, STEPS = 0.99, 4, 32

distributed.init_process_group("gloo", args.init_method)
rank, ranks = distributed.get_rank(), distributed.get_world_size()
make_deterministic(threads=1)
seed_generators(rank)

stack, address = contextlib.ExitStack(), [args.address]
if rank == 0 and not args.address:
    address = [stack.enter_context(seedsched.serve()).address]
distributed.broadcast_object_list(address)

# Every rank opens the same run, and is one worker of it. Only one keeps the log.
config = {"levels": [{"env_name": "CartPole-v1", "num_levels": 50}], "strategy": args.strategy}
run = seedsched.Client(address[0]).open_run(args.out.name, config)
envs = LevelVectorEnv(run.worker(rank, LANES), autoreset_mode="same_step")
log = seedsched.RunLog(args.out, run, start_again=True) if rank == 0 else None
distributed.barrier()  # all have joined before any loads

network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2 + 1))  # logits, then value
shared = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)

parts = {"run": run, "envs": envs, "network": network, "optimizer": optimizer}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=False)[rank]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    seedsched.set_generator_state(saved["generators"])
    observation = saved["observation"]
else:
    observation, _ = envs.reset()

for iteration in range(run.round, args.iterations):
    rows = []
    with envs.worker.rollout(), torch.no_grad():
        for _ in range(STEPS):
            logits = network(torch.as_tensor(observation))[:, :2]
            row = [observation, torch.distributions.Categorical(logits=logits).sample()]
            observation, reward, terminated, truncated, _ = envs.step(row[1].numpy())
            rows.append(map(torch.as_tensor, [*row, reward, terminated | truncated]))
        last_value = network(torch.as_tensor(observation))[:, 2]
    observations, actions, rewards, dones = map(torch.stack, zip(*rows, strict=True))

    output = shared(observations)
    policy, values = torch.distributions.Categorical(logits=output[..., :2]), output[..., 2]
    envs.report_values(values, last_value, gamma=GAMMA, gae_lambda=1, rewards="raw")
    returns, ahead = torch.zeros(STEPS, LANES), last_value
    for t in reversed(range(STEPS)):
        returns[t] = ahead = rewards[t] + GAMMA * ~dones[t] * ahead
    errors = returns - values
    optimizer.zero_grad()
    (0.1 * errors**2 - policy.log_prob(actions) * errors.detach()).mean().backward()
    optimizer.step()

    # Once all have reported, each names the round. It ends once, before any rank plays on.
    distributed.barrier()
    if log:
        hashed = {"weights": network, "optimizer": optimizer}
        log.advance(new_steps=ranks * LANES * STEPS, round=iteration, fingerprints=hashed)
    run.advance(round=iteration)

    # One file holds every rank's state, so that a crash cannot leave them at different rounds.
    saved = {name: part.state_dict() for name, part in parts.items()}
    saved |= {"generators": seedsched.generator_state(), "observation": observation}
    everyone = [None] * ranks
    distributed.all_gather_object(everyone, saved)
    if rank == 0:
        torch.save(everyone, args.out / "draft.pt")
        (args.out / "draft.pt").replace(checkpoint)
        print(f"iteration {iteration + 1}: train return {run.status().train_return}")

distributed.barrier()  # the daemon outlives every rank's last call
stack.close()
distributed.destroy_process_group()
