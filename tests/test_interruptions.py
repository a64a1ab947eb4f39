"""Ctrl-C, saves, loads and restarts at random moments leave a run as if it had never stopped."""

import contextlib
import functools
import pickle
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import Served, cartpole, config, interrupted_at

import seedsched
from seedsched.envs import LevelVectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*starts from round 0")
LANES = 3
ROLLOUT = 25  # steps in a round
STEPS = 200
# Ctrl-C comes after a random number of seedsched's lines, up to these.
LINES_IN_A_STEP = 400
LINES_IN_AN_ADVANCE = 3000
CONFIGS = {"gymnasium": cartpole(6, "plr"), "procgen": config(6, "plr", "starpilot")}


class Script:
    """A user's training loop, whose actions and values depend only on the count of steps."""

    def __init__(self, run, folder):
        self.run = run
        self.log = seedsched.RunLog(folder, run)
        self.envs = LevelVectorEnv(run.worker(0, LANES))
        self.observations, _ = self.envs.reset()
        self.steps = 0

    def act(self):
        rng = np.random.default_rng(self.steps)
        actions = rng.integers(self.envs.single_action_space.n, size=LANES)
        self.observations, *_ = self.envs.step(actions)

    def end_step(self, guard=contextlib.nullcontext):
        self.steps += 1
        if self.steps % ROLLOUT:
            return
        values = np.random.default_rng(self.steps).random((ROLLOUT + 1, LANES))
        self.envs.report_values(values, gamma=0.9, gae_lambda=0.9, rewards="raw")
        with guard():
            self.log.advance(self.steps * LANES)
        if self.run.round < self.steps // ROLLOUT:  # Ctrl-C came before the advance began
            self.log.advance(self.steps * LANES)

    def save(self):
        return pickle.dumps((self.envs.state_dict(), self.run.state_dict(), self.steps))

    def load(self, saved):
        envs_state, run_state, self.steps = pickle.loads(saved)
        self.run.load_state_dict(run_state)
        self.observations = self.envs.load_state_dict(envs_state)

    def ending(self, folder):
        self.log.close()
        tables = [(folder / name).read_text() for name in ("episodes.csv", "progress.csv")]
        return tables, self.run.levels()


@functools.cache
def unbroken(kind):
    """Return the fingerprints and the ending of a script that is never interrupted."""
    with tempfile.TemporaryDirectory() as folder:
        script = Script(seedsched.Scheduler(CONFIGS[kind]), folder)
        fingerprints = [seedsched.fingerprint(script.observations)]
        while script.steps < STEPS:
            script.act()
            script.end_step()
            fingerprints.append(seedsched.fingerprint(script.observations))
        assert script.run.status().episodes > LANES
        return fingerprints, script.ending(Path(folder))


class Interrupted(RuleBasedStateMachine):
    def __init__(self, kind, daemon, parent_folder):
        super().__init__()
        self.config = CONFIGS[kind]
        self.daemon = daemon
        self.fingerprints, self.ending = unbroken(kind)
        self.folder = Path(tempfile.mkdtemp(dir=parent_folder))
        self.script = self.start()
        self.saves = [self.script.save()]

    def start(self):
        if self.daemon is None:
            return Script(seedsched.Scheduler(self.config), self.folder)
        client = seedsched.Client(self.daemon.address)
        return Script(client.open_run(self.folder.name, self.config), self.folder)

    def check_observations(self):
        fingerprint = seedsched.fingerprint(self.script.observations)
        assert fingerprint == self.fingerprints[self.script.steps]

    @rule(steps=st.integers(1, 40))
    def train(self, steps):
        for _ in range(min(steps, STEPS - self.script.steps)):
            self.script.act()
            self.script.end_step()
            self.check_observations()

    @rule(line=st.integers(0, LINES_IN_A_STEP))
    def interrupt_a_step_and_save(self, line):
        script = self.script
        if script.steps == STEPS:
            return
        with interrupted_at(line):
            script.act()
        script.load(script.save())
        fingerprint = seedsched.fingerprint(script.observations)
        if fingerprint != self.fingerprints[script.steps]:  # the step finished before Ctrl-C acted
            assert fingerprint == self.fingerprints[script.steps + 1]
            script.end_step()
        self.save()

    @rule(line=st.integers(0, LINES_IN_AN_ADVANCE))
    def interrupt_the_end_of_a_round(self, line):
        self.train(ROLLOUT - 1 - self.script.steps % ROLLOUT)
        if self.script.steps < STEPS:
            self.script.act()
            self.script.end_step(functools.partial(interrupted_at, line))

    @rule()
    def save(self):
        self.saves.append(self.script.save())

    @rule(data=st.data(), new_process=st.booleans())
    def load(self, data, new_process):
        if new_process:
            self.script = self.start()
        index = data.draw(st.integers(0, len(self.saves) - 1))
        self.script.load(self.saves[index])
        self.check_observations()

    @rule(stop=st.sampled_from([signal.SIGTERM, signal.SIGKILL]))
    def restart_the_daemon(self, stop):
        if self.daemon is not None:
            self.daemon.process.send_signal(stop)
            self.daemon.process.wait()
            self.daemon.start()

    def teardown(self):
        if sys.exc_info()[0] is None:
            self.train(STEPS)
            assert self.script.ending(self.folder) == self.ending


@pytest.mark.parametrize("kind", CONFIGS)
def test_in_process(kind, tmp_path):
    machine = functools.partial(Interrupted, kind, None, tmp_path)
    run_state_machine_as_test(machine, settings=settings(max_examples=15, stateful_step_count=12))


def test_through_a_durable_daemon(tmp_path):
    with Served("--state-dir", tmp_path / "state") as daemon:
        machine = functools.partial(Interrupted, "gymnasium", daemon, tmp_path)
        few_examples = settings(max_examples=5, stateful_step_count=14)
        run_state_machine_as_test(machine, settings=few_examples)


@pytest.mark.parametrize("presses", [1, 2])
def test_a_run_can_be_saved_after_ctrl_c_inside_grpc(client, presses):
    run = client.open_run("interrupted", cartpole(strategy="uniform"))
    for line in range(0, 150, 3):
        with interrupted_at(line, presses, within=("grpc", "threading")):
            run.advance()
        assert seedsched.Scheduler.restore(run.snapshot()).round <= run.round
    client.delete_run("interrupted")
