"""The drop-ins against Procgen's own wrapper, which installs on Python 3.10 alone.

Run `make test-3.10`. Each pair plays one level, since a seed gives the two other levels.
"""

import pickle
import random

import numpy as np
import pytest

from seedsched import compat
from seedsched.envs.engines.libenv import ACTIONS

procgen = pytest.importorskip("procgen")
gym, gym3 = pytest.importorskip("gym"), pytest.importorskip("gym3")
pytestmark = pytest.mark.filterwarnings("ignore:reset.. restarts no episode")

STAND_STILL = 4  # an action

each_game = pytest.mark.parametrize(
    "options",
    [
        {"env_name": "starpilot", "num_levels": 1, "start_level": 7},
        {"env_name": "fruitbot", "num_levels": 1, "center_agent": False},
        {"env_name": "ninja", "distribution_mode": "exploration"},
        {"env_name": "bossfight", "num_levels": 1, "start_level": 3, "render_mode": "rgb_array"},
    ],
    ids=lambda options: options["env_name"],
)


def described(value):
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return value


class Script:
    """Makes random calls. Two scripts with the same seed make the same calls."""

    def __init__(self, env, base, seed):
        self.env = env
        self.base = base  # the gym3 environment beneath `env`
        self.random = random.Random(seed)
        self.states = []
        self.ends = 0

    def actions(self):
        kind = self.random.choice([np.int32, np.int64, np.uint8, np.float32])
        return np.array([self.random.randrange(ACTIONS) for _ in range(self.base.num)], kind)

    def play(self):
        for _ in range(40):
            self.base.act(self.actions())
            self.ends += self.base.observe()[2].sum()

    def save(self):
        self.states.append(self.base.callmethod("get_state"))
        return [type(state) for state in self.states[-1]]

    def restore(self):
        if not self.states:
            return None
        return self.base.callmethod("set_state", self.random.choice(self.states))

    def spoil_what_was_returned(self):
        rewards, observations, firsts = self.base.observe()
        rewards[:] = 7
        observations["rgb"][:] = 7
        firsts[:] = True
        self.base.get_info()[0].clear()

    def keys(self):
        keys = ["LEFT", "RIGHT", "UP", "DOWN", "D", "A", "Q", "X"]
        return self.base.keys_to_act([self.random.sample(keys, count) for count in range(5)])

    def gym3_calls(self):
        base = self.base
        return [
            self.play,  # three times as likely as the other calls
            self.play,
            self.play,
            self.save,
            self.restore,
            self.keys,
            self.spoil_what_was_returned,
            base.observe,
            base.get_info,
            base.get_combos,
            lambda: base.act(self.actions()),
        ]

    def vector_calls(self):
        return [
            *self.gym3_calls(),
            self.env.reset,
            self.env.step_wait,
            self.env.render,
            lambda: self.env.render("rgb_array"),
            lambda: self.env.step(self.actions()),
            lambda: self.env.step_async(self.actions()),
        ]

    def finish_episode(self):
        done = False
        while not done:
            result = self.env.step(self.random.randrange(ACTIONS))
            done = result[2]
        self.ends += 1
        return result

    def gym_calls(self):
        return [
            self.play,
            self.save,
            self.restore,
            self.finish_episode,
            self.env.reset,
            lambda: self.env.render(mode="rgb_array"),
            lambda: self.env.step(self.random.randrange(ACTIONS)),
        ]


def compare(pairs, calls, count):
    """`pairs` has our environment with its gym3 environment, and then the same for Procgen."""
    scripts = [Script(env, base, seed=0) for env, base in pairs]
    for number in range(count):
        chosen = [script.random.choice(calls(script)) for script in scripts]
        ours, theirs = (described(call()) for call in chosen)
        assert ours == theirs, f"call {number}, {chosen[0].__name__}"
    assert scripts[0].ends


@each_game
def test_the_vector_answers_random_calls_as_procgens_does(options):
    ours, theirs = compat.ProcgenEnv(2, **options), procgen.ProcgenEnv(2, **options)
    assert described(ours.step_wait()) == described(theirs.step_wait())
    count = 40 if "render_mode" in options else 600  # large pictures are slow
    compare([(ours, ours.env), (theirs, theirs.env)], Script.vector_calls, count)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


@each_game
def test_make_answers_random_calls_as_gym_make_does(options):
    id = f"procgen:procgen-{options['env_name']}-v0"
    options = {name: value for name, value in options.items() if name != "env_name"}
    ours, theirs = compat.make(id, **options), gym.make(id, **options)
    assert isinstance(ours, gym.Env)
    assert ours.spec.id == theirs.spec.id
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    pairs = [(ours, ours.unwrapped.env), (theirs.unwrapped, gym3.unwrap(theirs.unwrapped.env))]
    compare(pairs, Script.gym_calls, 15 if "render_mode" in options else 60)


def test_make_takes_gyms_own_keywords():
    options = {"num_levels": 1, "apply_api_compatibility": True, "max_episode_steps": 5}
    ours, theirs = (
        make("procgen:procgen-maze-v0", disable_env_checker=True, **options)
        for make in (compat.make, gym.make)
    )
    assert described(ours.reset()) == described(theirs.reset())
    for _ in range(5):
        result = ours.step(STAND_STILL)
        np.testing.assert_equal(result, theirs.step(STAND_STILL))
    _, _, _, truncated, _ = result
    assert truncated
    assert ours.run.config.budget == 1


def test_gym3s_wrappers_take_it(tmp_path):
    def wrapped(library, vector):
        def part(game):
            env = library.ProcgenGym3Env(2, game, num_levels=1)
            return gym3.ExtractDictObWrapper(env, "rgb")

        env = gym3.ConcatEnv([part("starpilot"), part("bigfish")])
        return vector(gym3.TrajectoryRecorderWrapper(env, str(tmp_path / library.__name__)))

    theirs = wrapped(procgen, procgen.env.ToBaselinesVecEnv)
    for vector in (compat.ToBaselinesVecEnv, gym3.ToBaselinesVecEnv):
        ours = wrapped(compat, vector)
        assert (ours.env.ob_space, ours.env.ac_space) == (theirs.env.ob_space, theirs.env.ac_space)
        assert ours.observation_space == theirs.observation_space
        assert ours.action_space == theirs.action_space
    ours = wrapped(compat, compat.ToBaselinesVecEnv)
    assert described(ours.reset()) == described(theirs.reset())
    for actions in np.random.default_rng(0).integers(ACTIONS, size=(300, 4)):
        assert described(ours.step(actions)) == described(theirs.step(actions))
    assert len([*(tmp_path / "seedsched.compat").iterdir()]) > 0


def test_the_curriculum_is_reached_through_gym3s_wrappers():
    env = compat.ProcgenGym3Env(2, "starpilot", num_levels=5, strategy="plr", steps_per_round=100)
    venv = compat.ToBaselinesVecEnv(gym3.ExtractDictObWrapper(env, "rgb"))
    for _ in range(100):
        venv.step(gym3.types_np.sample(venv.env.ac_space, bshape=(2,)))
    learner = {"gamma": 0.999, "gae_lambda": 0.95, "rewards": "raw"}
    venv.env.callmethod("report_values", np.ones((101, 2)), **learner)
    assert venv.run.round == 1
    venv.close()
    assert env.closed


def test_the_vectors_spaces_suit_both_gym_and_gymnasium():
    import gymnasium

    venv = compat.ProcgenEnv(2, "starpilot", num_levels=5, rand_seed=0)
    theirs = procgen.ProcgenEnv(2, "starpilot")
    assert venv.observation_space == theirs.observation_space
    assert venv.action_space == theirs.action_space
    for library in (gym, gymnasium):
        assert isinstance(venv.action_space, library.spaces.Discrete)
        assert isinstance(venv.observation_space, library.spaces.Dict)
        assert isinstance(venv.observation_space["rgb"], library.spaces.Box)
    assert type(pickle.loads(pickle.dumps(venv.action_space))) is gymnasium.spaces.Discrete


def test_the_vector_suits_the_old_gyms_wrappers():
    venv = compat.ProcgenEnv(2, "starpilot", num_levels=5, rand_seed=0)
    wrapped = gym.Wrapper(venv)
    wrapped.step(np.zeros(2))
    wrapped.report_values(np.zeros((2, 2)), gamma=0.999, gae_lambda=0.95, rewards="raw")
    assert wrapped.unwrapped is venv
