"""Memory over many reseeds and many levels, and how snapshots grow."""

import functools

import psutil
from measure import config, in_turns, ratios, report, warmed

import seedsched
from seedsched.envs import ProcgenEnv


def growth(reseeds, **options):
    """Bytes of resident memory that each reseed adds, after a warm-up."""
    run = seedsched.Scheduler(config(200, "uniform", "bigfish"))
    worker = run.worker(0)
    env = ProcgenEnv(worker, **options)

    def reseed(count):
        for _ in range(count // 250):
            with worker.rollout():
                for _ in range(250):
                    env.reset()
            run.advance()
        return psutil.Process().memory_info().rss

    before = reseed(5000)
    return (reseed(reseeds) - before) / reseeds


report("growth over a million reseeds within the cache", [growth(1_000_000)], "bytes each")
report("growth over 30,000 rebuilds, with no cache", [growth(30_000, cache_bytes=0)], "bytes each")

with seedsched.serve() as daemon, seedsched.Client(daemon.address) as client:
    warmed(client.open_run("small", config(200)))
    before = psutil.Process(daemon.pid).memory_info().rss
    warmed(client.open_run("large", config(10**6)))
    added = psutil.Process(daemon.pid).memory_info().rss - before
    report("the daemon at a million levels, all scored", [added / 10**6], "bytes a level")

contenders = {}
for size in (10**5, 10**6):
    warmed(run := seedsched.Scheduler(config(size)))
    restore = functools.partial(seedsched.Scheduler.restore, run.snapshot())
    report(f"snapshot of {size:,} levels", [len(run.snapshot()) / size], "bytes a level")
    # A run that has not changed returns its last snapshot again, so end a round first.
    contenders["snapshot", size] = lambda run=run: bool(run.advance() and run.snapshot())
    contenders["restore", size] = lambda restore=restore: bool(restore())
rates = in_turns(contenders, 5)
for name in ("snapshot", "restore"):
    report(f"{name} of a million levels", [1 / rate for rate in rates[name, 10**6]], "s")
    report(f"{name}: time for ten times the levels", ratios(rates[name, 10**5], rates[name, 10**6]))
