"""Play the same actions on Procgen and on EnvPool, in all 16 games, and say where they differ."""

import argparse

import numpy as np

from seedsched.core.games import GAMES
from seedsched.envs import ProcgenEnv


def episodes(engine, game, levels, steps):
    """For each mode and level: its frames, and its rewards and ends."""
    for mode in ("easy", "hard", *GAMES[game].extra_modes):
        env = ProcgenEnv(env_name=game, distribution_mode=mode, engine=engine)
        for level in range(levels):
            frames, events = [env.reset(options={"start_level": level})[0]], []
            for action in np.random.RandomState(level).randint(15, size=steps):
                frame, reward, terminated, truncated, info = env.step(action)
                frames.append(frame)
                events.append((reward, terminated, truncated, info.get("success", False)))
                if terminated or truncated:
                    break
            yield np.array(frames), np.array(events, float)
        env.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, default=5)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    for game in GAMES:
        both = (episodes(name, game, args.levels, args.steps) for name in ("envpool", "procgen"))
        equal, changed = [], []
        for (frames, events), (their_frames, their_events) in zip(*both, strict=True):
            equal.append(np.array_equal(events, their_events))
            length = min(len(frames), len(their_frames))
            changed.append((frames[:length] != their_frames[:length]).any(axis=-1))
        print(
            f"{game}: {sum(equal)} of {len(equal)} episodes equal, "
            f"{np.concatenate(changed).mean():.4%} of pixels differ"
        )
