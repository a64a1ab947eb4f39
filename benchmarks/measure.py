"""Side-by-side timing: contenders take turns, so that a slow moment hits them alike."""

import random
import statistics
import time
import warnings

import seedsched

LANES, EACH = 64, 4  # 256 episodes a round
warnings.filterwarnings("ignore", ".*piling up")  # some first rounds are large on purpose


def rate(work):
    """Units a second, for a function that returns how many units it did."""
    started = time.perf_counter()
    units = work()
    return units / (time.perf_counter() - started)


def in_turns(contenders, repeats):
    rates = {name: [] for name in contenders}
    for _ in range(repeats):
        for name in random.sample(list(contenders), len(contenders)):
            rates[name].append(rate(contenders[name]))
    return rates


def in_slices(contenders, repeats):
    """Finer turns, for generators that yield the units of each slice of one repeat."""
    rates = {name: [] for name in contenders}
    for _ in range(repeats):
        running = {name: work() for name, work in contenders.items()}
        units, seconds = dict.fromkeys(running, 0), dict.fromkeys(running, 0.0)
        while running:
            for name in random.sample(list(running), len(running)):
                started = time.perf_counter()
                try:
                    units[name] += next(running[name])
                except StopIteration:
                    del running[name]
                seconds[name] += time.perf_counter() - started
        for name, values in rates.items():
            values.append(units[name] / seconds[name])
    return rates


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def report(label, values, unit="x"):
    """Print the median, with the lowest and highest repeat."""
    low, middle, high = (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        for value in (min(values), statistics.median(values), max(values))
    )
    spread = f" ({low} to {high})" if len(values) > 1 else ""
    print(f"{label:<72} {middle} {unit}{spread}", flush=True)


def config(levels, strategy="plr", game="coinrun"):
    pool = {"env_name": game, "distribution_mode": "easy", "num_levels": levels}
    return seedsched.Config(levels=[pool], strategy=strategy)


def play_rollout(worker, each=EACH):
    with worker.rollout():
        for _ in range(each):
            for lane in range(worker.lanes):
                value = random.random()
                worker.report(worker.next_level(lane), value, 100, value, value > 0.5)
    return each * worker.lanes


def play_rounds(run, worker, rounds):
    episodes = 0
    for _ in range(rounds):
        episodes += play_rollout(worker)
        run.advance()
    return episodes


def warmed(run):
    """Play until every level has a score, so that the whole ranking is in use."""
    worker = run.worker(0, LANES)
    while (status := run.status(top=0)).coverage < 1:
        play_rollout(worker, min(2048, max(EACH, status.levels // LANES)))
        run.advance()
    play_rounds(run, worker, 20)
    return worker
