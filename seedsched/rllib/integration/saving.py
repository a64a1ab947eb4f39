"""Gathers all that an exact resume needs from a job's processes, and hands it back to them."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import cloudpickle
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from seedsched.core import loading, snapshot, stored
from seedsched.core.model import differences
from seedsched.envs.engines import registry, selection
from seedsched.errors import SnapshotError
from seedsched.experiments import checkpoints, resume
from seedsched.rllib import internals
from seedsched.rllib.integration.driver import DriverPart
from seedsched.rllib.integration.group import on_learners, on_runners
from seedsched.rllib.integration.policy import ConnectorStates
from seedsched.rllib.integration.runner import RunnerPart

_SETTINGS = (
    *("gamma", "lambda_", "n_step", "tau", "target_network_update_freq", "training_intensity"),
    *("train_batch_size_per_learner", "minibatch_size", "num_epochs", "rollout_fragment_length"),
    *("clip_param", "vf_loss_coeff", "kl_target", "use_kl_loss", "grad_clip", "batch_mode"),
)


class Layout(TypedDict):
    """What must be as before for the saved episodes to go on."""

    num_env_runners: int
    num_envs_per_env_runner: int
    engine: str | None
    learners: int


class JobState(TypedDict):
    version: int
    layout: Layout
    system: dict[str, Any]
    runners: dict[int, bytes]
    learners: list[dict[str, Any]]
    connectors: ConnectorStates
    generators: dict[str, Any]
    iteration: int
    snapshot: bytes
    hyperparameters: dict[str, Any]  # missing from version 1 states that were kept in memory
    settings: dict[str, Any]  # these two are missing before version 3
    replay_buffer: bytes | None


def hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a restore would overwrite with the values that they had reached."""
    names = ("lr", "actor_lr", "critic_lr", "alpha_lr", "kl_coeff", "entropy_coeff")
    return {name: settings.get(name) for name in names}


def _settings(config: AlgorithmConfig) -> dict[str, Any]:
    """The others that decide what is learned."""
    return {name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)}


def state_of(driver: DriverPart) -> JobState:
    algorithm, options = driver.algorithm, driver.plan.options
    if driver.stepping:
        reason = "this checkpoint is taken within an iteration; save in on_train_result instead"
        resume.inexact([reason], options.inexact, refuse_by_default=False)
    elif driver.cut_short:
        reason = "the last iteration was cut short, so this would save half of it"
        resume.inexact([reason], options.inexact, refuse_by_default=True)
    buffer = algorithm.local_replay_buffer
    return JobState(
        version=checkpoints.VERSION,
        layout=_layout(driver),
        system=driver.system(options.engine),
        runners=on_runners(algorithm.env_runner_group, lambda part: part.save()),
        learners=on_learners(algorithm.learner_group, lambda part: part.state_dict()),
        connectors=driver.connector_states(),
        generators=driver.generators.state,
        iteration=algorithm.iteration,
        hyperparameters=hyperparameters(vars(algorithm.config)),
        settings=_settings(algorithm.config),
        # The whole object: its own `get_state` leaves out its generator.
        replay_buffer=None if buffer is None else zlib.compress(cloudpickle.dumps(buffer), 1),
        snapshot=driver.job.run.snapshot(),  # last: the runners have flushed by now
    )


@contextlib.contextmanager
def restoring(driver: DriverPart, state: JobState) -> Iterator[None]:
    """Goes around RLlib's own restore: refuses before it, and loads after its syncs."""
    engine, layout = _engine_for(driver, state)
    run_state, seed = _run_to_restore(driver, state)
    _check(driver, state, engine, layout)
    replays = state["layout"] == layout and _episodes_replay(driver, state)
    algorithm = driver.algorithm
    on_learners(algorithm.learner_group, lambda part: internals.accept_any_weights(part.learner))
    for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
        on_runners(group, lambda part: internals.accept_any_weights(part.runner))
    driver.cut_short = True
    yield
    driver.job.restore(run_state)
    if driver.chose_seed:
        driver.plan.use_seed(seed)
    driver.plan.prefer_engine(engine)
    driver.follow_run()
    driver.bind_runners()
    _load(driver, state, keep_episodes=state["layout"] == layout, warned=not replays)
    driver.cut_short = False


def _run_to_restore(driver: DriverPart, state: JobState) -> tuple[bytes, int]:
    """The saved run, with any options of its strategy that the user or PBT changed; its seed."""
    blob = state["snapshot"]
    tree, now = snapshot.decode(blob), driver.plan.curriculum.to_dict()
    saved = tree["config"]
    if driver.chose_seed or driver.trial_name:  # PBT hands one trial another's checkpoint
        now["seed"] = saved["seed"]
    if origin := stored.history_in(tree).get("origin"):  # it was reconfigured, and stays so
        resume.check_curriculum(saved, now, origin)
        return blob, saved["seed"]
    changes = differences(saved["strategy"], now["strategy"], "strategy")
    # Up to version 2, the same words may have meant `preset: paper`, so that is no chosen change.
    other_preset = state["version"] < 3 and any(
        "smoothing" in c or "transform" in c for c in changes
    )
    if saved["strategy"]["name"] == now["strategy"]["name"] and not other_preset:
        saved["strategy"] = now["strategy"]
    resume.check_curriculum(saved, now)
    if not changes:
        return blob, saved["seed"]
    blob = snapshot.encode(tree)
    try:
        loading.load(blob)
    except SnapshotError:
        raise SnapshotError(
            f"the strategy's saved state does not fit its new options ({'; '.join(changes)}). "
            "Restore those options, or start a new run"
        ) from None
    if driver.trial_name is None:
        resume.inexact(changes, driver.plan.options.inexact, refuse_by_default=False)
    return blob, saved["seed"]


def _layout(driver: DriverPart) -> Layout:
    algorithm = driver.algorithm
    engines = on_runners(algorithm.env_runner_group, lambda part: part.engine_name())
    return Layout(
        num_env_runners=algorithm.config.num_env_runners,
        num_envs_per_env_runner=algorithm.config.num_envs_per_env_runner,
        engine=next(filter(None, engines.values()), None),
        learners=max(1, algorithm.config.num_learners),
    )


def _engine_for(driver: DriverPart, state: JobState) -> tuple[str | None, Layout]:
    """The Procgen engine to resume on, and the layout that this job then has."""
    if state["version"] > checkpoints.VERSION:
        raise SnapshotError("this state is from a newer seedsched; upgrade seedsched")
    plan, saved, layout = driver.plan, resume.engine_of(state), _layout(driver)
    if saved == plan.options.engine or not plan.plays_procgen:
        return plan.options.engine, layout
    layout["engine"] = plan.engine_name(saved)
    return registry.family(layout["engine"]) or saved, layout


def _check(driver: DriverPart, state: JobState, engine: str | None, layout: Layout) -> None:
    """Refuse, or warn of, whatever would make the resumed run differ from the unbroken one."""
    plan = driver.plan
    cure = selection.cure_for(resume.engine_of(state))
    changes = [
        f"{change}{cure if change.startswith('engine') else ''}, so running episodes start anew"
        for change in differences(state["layout"], layout)
    ]
    resume.inexact(changes, plan.options.inexact, refuse_by_default=not plan.live)

    if driver.trial_name is None:  # population-based training changes them on purpose
        now = _settings(driver.algorithm.config)
        changes = differences(state.get("settings", now), now)
        resume.inexact(changes, plan.options.inexact, refuse_by_default=True)

    reasons = []
    if plan.live:
        reasons += [
            "with `updates: live`, results depend on timing, and running episodes start anew"
        ]
    if driver.algorithm.local_replay_buffer is not None and not state.get("replay_buffer"):
        reasons += ["the checkpoint is from a release that did not save the replay buffer"]
    if set(range(1, state["layout"]["num_env_runners"] + 1)) - set(state["runners"]):
        reasons += ["an env runner was down when the checkpoint was taken"]
    resume.inexact(reasons, plan.options.inexact, refuse_by_default=False)
    resume.warn_of_system(state["system"], driver.system(engine))


def _episodes_replay(driver: DriverPart, state: JobState) -> bool:
    """Refuse, or warn, before anything is loaded, if the running episodes cannot go on."""
    saved = {index: ray.put(blob) for index, blob in state["runners"].items()}

    def check(part: RunnerPart) -> str | None:
        return part.check(ray.get(saved[part.index])) if part.index in saved else None

    problems = [*filter(None, on_runners(driver.algorithm.env_runner_group, check).values())]
    _refuse_lost_episodes(driver, problems)
    return not problems


def _refuse_lost_episodes(driver: DriverPart, problems: list[str]) -> None:
    resume.inexact(problems[:1], driver.plan.options.inexact, refuse_by_default=True)


def _load(driver: DriverPart, state: JobState, keep_episodes: bool, warned: bool) -> None:
    algorithm = driver.algorithm
    if buffer := state.get("replay_buffer"):
        algorithm.local_replay_buffer = cloudpickle.loads(zlib.decompress(buffer))
    driver.generators.state = state["generators"]
    connectors, iteration, learners = state["connectors"], state["iteration"], state["learners"]
    # Each runner fetches only its own state from Ray's object store.
    saved = {i: ray.put(blob) for i, blob in state["runners"].items()} if keep_episodes else {}

    def load_runner(part: RunnerPart) -> str | None:
        if part.index in saved:
            return part.load(ray.get(saved[part.index]))
        part.load_connector_states(connectors)
        part.reseed(iteration)
        return None

    problems = list(filter(None, on_runners(algorithm.env_runner_group, load_runner).values()))
    for pipeline, pipeline_state in zip(driver.pipelines(), connectors, strict=True):
        pipeline.set_state(pipeline_state)
    now, steps = hyperparameters(vars(algorithm.config)), driver.env_steps
    changed = {name for name, old in state.get("hyperparameters", now).items() if old != now[name]}
    on_learners(
        algorithm.learner_group,
        lambda part: part.load_state_dict(learners[part.rank % len(learners)], changed, steps),
    )
    if not warned:
        _refuse_lost_episodes(driver, problems)
