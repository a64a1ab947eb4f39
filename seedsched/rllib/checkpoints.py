"""Saves and restores all that an exact resume needs, on any file system that RLlib takes."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import cloudpickle
import numpy as np
import pyarrow.fs
import ray
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.typing import StateDict

from seedsched import files
from seedsched.core.reconfigure import warm_started_run
from seedsched.core.validation import differences
from seedsched.envs.engines import selection
from seedsched.errors import InvalidArgumentError, SnapshotError, StorageError
from seedsched.logs import checkpoints
from seedsched.migrations.checkpoints import upgrade_job_state
from seedsched.repro import generators
from seedsched.rllib import ray_internals
from seedsched.rllib.driver import SCHEDULED, fixed_settings
from seedsched.rllib.env_runner import RunnerPart
from seedsched.rllib.learner import LearnerPart, on_learners
from seedsched.rllib.policy import MODULE_FOLDER, ConnectorStates
from seedsched.rllib.runner_levels import on_runners, runner_groups
from seedsched.run import restore

if TYPE_CHECKING:
    from seedsched.rllib.algorithm import DriverPart

# Left out of the policy's config, so that evaluation works where the user's classes do not import.
_ONLY_FOR_TRAINING = (
    "env_runner_cls",
    ray_internals.LEARNER_CLASS_KEY,
    "custom_evaluation_function",
    "evaluation_config",
)
# The keys of `evaluation_config` that `seedsched.evaluate` follows.
_EVALUATION_KEYS = ("env_config", "explore")


class Layout(TypedDict):
    """The settings that must be unchanged for a checkpoint's running episodes to continue."""

    num_env_runners: int
    num_envs_per_env_runner: int
    engine: str | None
    learners: int


class JobState(TypedDict):
    """All that seedsched adds to RLlib's own state. Checkpoints store these keys."""

    version: int
    layout: Layout
    system: dict[str, Any]
    runners: dict[int, bytes]
    learners: list[dict[str, Any]]
    connectors: ConnectorStates
    generators: dict[str, Any]
    iteration: int
    snapshot: bytes
    procgen_engine: str | None
    hyperparameters: dict[str, Any]
    settings: dict[str, Any] | None  # None if they are not known
    replay_buffer: bytes | None


def hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `SCHEDULED` settings, which a restore would overwrite with their saved values."""
    return {name: settings.get(name) for name in SCHEDULED}


def job_state(driver: DriverPart) -> JobState:
    algorithm = driver.algorithm
    options = driver.plan.options
    if driver.stepping:
        reason = "this checkpoint is taken within an iteration; save in on_train_result instead"
        checkpoints.refuse_or_warn([reason], options.inexact, refuse_by_default=False)
    elif driver.cut_short:
        reason = "the last iteration was cut short, so this would save half of it"
        checkpoints.refuse_or_warn([reason], options.inexact, refuse_by_default=True)
    buffer = algorithm.local_replay_buffer
    return JobState(
        version=checkpoints.VERSION,
        layout=_layout(driver),
        procgen_engine=options.engine,
        system=driver.system(options.engine),
        runners=on_runners(algorithm.env_runner_group, lambda part: part.save()),
        learners=on_learners(algorithm.learner_group, lambda part: part.state_dict()),
        connectors=driver.connector_states(),
        generators=driver.generators.state,
        iteration=algorithm.iteration,
        hyperparameters=hyperparameters(vars(algorithm.config)),
        settings=fixed_settings(algorithm.config),
        # The whole object: its own `get_state` leaves out its generator.
        replay_buffer=None if buffer is None else zlib.compress(cloudpickle.dumps(buffer), 1),
        snapshot=driver.job.run.snapshot(),  # last: the runners have flushed by now
    )


def _upgraded(state: Any, config: Mapping[str, Any]) -> JobState:
    """Return the state in the current format. Missing hyperparameters come from `config`."""
    if state["version"] > checkpoints.VERSION:
        raise SnapshotError("this state is from a newer seedsched; upgrade seedsched")
    return cast(JobState, upgrade_job_state(state, hyperparameters(config)))


@contextlib.contextmanager
def restoring(driver: DriverPart, state: JobState) -> Iterator[None]:
    """Wrap RLlib's own restore: run the checks first, and load our state after RLlib's syncs."""
    state = _upgraded(state, vars(driver.algorithm.config))
    engine, layout = _engine_for(driver, state)
    run_state, seed = driver.run_to_restore(state["snapshot"], state["version"])
    _check(driver, state, engine, layout)
    same_layout = state["layout"] == layout
    episodes_continue = same_layout and _check_running_episodes(driver, state)
    algorithm = driver.algorithm
    on_learners(
        algorithm.learner_group, lambda part: ray_internals.accept_any_weights(part.learner)
    )
    for group in runner_groups(algorithm):
        on_runners(group, lambda part: ray_internals.accept_any_weights(part.runner))
    driver.cut_short = True  # so that a restore that fails half way cannot be saved
    yield
    driver.restore_run(run_state, seed)
    driver.plan.set_options(engine=engine)
    driver.follow_run()
    driver.bind_runners()
    _load(driver, state, keep_episodes=same_layout, already_warned=not episodes_continue)
    driver.cut_short = False


def _layout(driver: DriverPart) -> Layout:
    algorithm = driver.algorithm
    engines = on_runners(algorithm.env_runner_group, lambda part: part.engine_spec())
    return Layout(
        num_env_runners=algorithm.config.num_env_runners,
        num_envs_per_env_runner=algorithm.config.num_envs_per_env_runner,
        engine=next((spec.label for spec in engines.values() if spec), None),
        learners=max(1, algorithm.config.num_learners),
    )


def _engine_for(driver: DriverPart, state: JobState) -> tuple[str | None, Layout]:
    """Return the Procgen engine to resume on, and the layout that this job then has."""
    plan = driver.plan
    saved_engine = state["procgen_engine"]
    layout = _layout(driver)
    if saved_engine == plan.options.engine or not plan.plays_procgen:
        return plan.options.engine, layout
    engine = plan.engine_spec(saved_engine)
    layout["engine"] = engine.label
    return engine.procgen or saved_engine, layout


def _check(driver: DriverPart, state: JobState, engine: str | None, layout: Layout) -> None:
    """Refuse, or warn of, whatever would make the resumed run differ from an unbroken run."""
    plan = driver.plan
    engine_fix = selection.fix_for(state["procgen_engine"])
    changes = []
    for key, current in layout.items():
        fix = engine_fix if key == "engine" else ""
        for change in differences(state["layout"].get(key), current, key):
            changes.append(f"{change}{fix}, so running episodes start anew")
    checkpoints.refuse_or_warn(changes, plan.options.inexact, refuse_by_default=not plan.live)

    if driver.trial is None:  # population-based training changes these settings on purpose
        settings = fixed_settings(driver.algorithm.config)
        changes = differences(state["settings"] or settings, settings)
        checkpoints.refuse_or_warn(changes, plan.options.inexact, refuse_by_default=True)

    reasons = []
    if plan.live:
        reasons.append(
            "with `updates: live`, results depend on timing, and running episodes start anew"
        )
    if driver.algorithm.local_replay_buffer is not None and not state["replay_buffer"]:
        reasons.append("the checkpoint is from a release that did not save the replay buffer")
    remote_runners = range(1, state["layout"]["num_env_runners"] + 1)
    if any(index not in state["runners"] for index in remote_runners):
        reasons.append("an env runner was down when the checkpoint was taken")
    checkpoints.refuse_or_warn(reasons, plan.options.inexact, refuse_by_default=False)
    checkpoints.warn_of_system(state["system"], driver.system(engine))


def _check_running_episodes(driver: DriverPart, state: JobState) -> bool:
    """Return whether the running episodes can continue. If not, refuse or warn before loading."""
    saved = {index: ray.put(blob) for index, blob in state["runners"].items()}

    def check(part: RunnerPart) -> str | None:
        return part.check(ray.get(saved[part.index])) if part.index in saved else None

    answers = on_runners(driver.algorithm.env_runner_group, check)
    problems = [problem for problem in answers.values() if problem]
    _refuse_lost_episodes(driver, problems)
    return not problems


def _refuse_lost_episodes(driver: DriverPart, problems: list[str]) -> None:
    checkpoints.refuse_or_warn(problems[:1], driver.plan.options.inexact, refuse_by_default=True)


def _load(driver: DriverPart, state: JobState, keep_episodes: bool, already_warned: bool) -> None:
    algorithm = driver.algorithm
    if state["replay_buffer"]:
        algorithm.local_replay_buffer = cloudpickle.loads(zlib.decompress(state["replay_buffer"]))
    driver.generators.state = state["generators"]
    # Locals, so that the functions that go to other processes do not take all of `state` along.
    connectors = state["connectors"]
    iteration = state["iteration"]
    learners = state["learners"]
    saved = {}
    if keep_episodes:  # each runner fetches only its own state from Ray's object store
        saved = {index: ray.put(blob) for index, blob in state["runners"].items()}

    def load_runner(part: RunnerPart) -> str | None:
        if part.index in saved:
            return part.load(ray.get(saved[part.index]))
        part.load_connector_states(connectors)
        part.reseed(iteration)
        return None

    answers = on_runners(algorithm.env_runner_group, load_runner)
    problems = [problem for problem in answers.values() if problem]
    for pipeline, pipeline_state in zip(driver.pipelines(), connectors, strict=True):
        pipeline.set_state(pipeline_state)
    current = hyperparameters(vars(algorithm.config))
    changed = {name for name, old in state["hyperparameters"].items() if old != current[name]}
    steps = driver.env_steps

    def load_learner(part: LearnerPart) -> None:
        # The job may now have more learners than the checkpoint.
        part.load_state_dict(learners[part.rank % len(learners)], changed, steps)

    on_learners(algorithm.learner_group, load_learner)
    if not already_warned:
        _refuse_lost_episodes(driver, problems)


def write_checkpoint(checkpoint: Path, state: JobState, config: dict[str, Any]) -> None:
    """Add our files to a checkpoint that RLlib has written. `config` is for `load_policy`."""
    trainer = {key: value for key, value in _upgraded(state, config).items() if key != "snapshot"}
    policy = {"config": _policy_config(config), "connectors": state["connectors"]}
    (checkpoint / checkpoints.FOLDER).mkdir()
    (checkpoint / checkpoints.SNAPSHOT).write_bytes(state["snapshot"])
    (checkpoint / checkpoints.TRAINER).write_bytes(cloudpickle.dumps(trainer))
    (checkpoint / checkpoints.POLICY).write_bytes(cloudpickle.dumps(policy))
    checkpoints.write_manifest(
        checkpoint,
        {key: trainer[key] for key in ("iteration", "layout", "system", "procgen_engine")},
    )


def _policy_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `load_policy` and `evaluate` need."""
    overrides = config.get("evaluation_config") or {}
    if not isinstance(overrides, Mapping):
        overrides = overrides.to_dict()
    kept = {
        key: value
        for key, value in config.items()
        if key not in _ONLY_FOR_TRAINING and not key.startswith("callbacks_")
    }
    kept["evaluation_config"] = {
        key: overrides[key] for key in _EVALUATION_KEYS if key in overrides
    }
    return kept


def read_checkpoint(checkpoint: Path) -> JobState:
    checkpoints.read_manifest(checkpoint)
    state = cloudpickle.loads((checkpoint / checkpoints.TRAINER).read_bytes())
    state["snapshot"] = (checkpoint / checkpoints.SNAPSHOT).read_bytes()
    if "hyperparameters" in state:
        return _upgraded(state, {})
    policy = cloudpickle.loads((checkpoint / checkpoints.POLICY).read_bytes())
    return _upgraded(state, policy["config"])


def start_from(driver: DriverPart, checkpoint: Path) -> None:
    """Take another job's weights, optimiser, normalisers and level statistics, and no more."""
    algorithm = driver.algorithm
    saved = read_checkpoint(checkpoint)
    _check_fit(driver, checkpoint, saved["connectors"])
    saved_run = restore.load_to_read(saved["snapshot"])
    run_state = warm_started_run(saved_run, driver.plan.curriculum)
    learners = algorithm.learner_group
    # RLlib's restore brings the other job's learning rate too, so these are loaded again after it.
    learner_states = on_learners(learners, lambda part: part.state_dict())
    normalizer = saved["learners"][0].get("normalizer")
    if normalizer:  # take its statistics, without the returns of the other job's running episodes
        inherited = {"normalizer": normalizer | {"running": {}}}
        learner_states = [state | inherited for state in learner_states]

    def keep_own_settings(part: LearnerPart) -> None:
        part.load_state_dict(learner_states[part.rank], changed=set(SCHEDULED), steps=0)

    on_learners(learners, lambda part: ray_internals.accept_any_weights(part.learner))
    learners.restore_from_path(str(checkpoint / "learner_group"))
    on_learners(learners, keep_own_settings)
    driver.job.restore(run_state.snapshot())
    driver.bind_runners()
    for pipeline, connectors in zip(driver.pipelines(), saved["connectors"], strict=True):
        pipeline.set_state(connectors)
    for group in runner_groups(algorithm):
        on_runners(group, lambda part: ray_internals.accept_any_weights(part.runner))
        on_runners(group, lambda part: part.load_connector_states(saved["connectors"]))
        group.sync_weights(from_worker_or_learner_group=learners, inference_only=True)


def _check_fit(driver: DriverPart, checkpoint: Path, connectors: ConnectorStates) -> None:
    """Raise if the network differs. RLlib would skip such weights, and say so only in a log."""

    def described(weights: StateDict, states: ConnectorStates) -> dict[str, object]:
        shapes = {name: np.shape(value) for name, value in weights.items()}
        env_to_module, _ = states
        stateful_connectors = sorted(name for name, state in env_to_module.items() if state)
        return shapes | {"preprocessing": stateful_connectors}

    with generators.preserved():
        old = RLModule.from_checkpoint(str(checkpoint / MODULE_FOLDER)).get_state()
    new = driver.algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID]
    changes = differences(described(old, connectors), described(new, driver.connector_states()))
    if changes:
        raise SnapshotError(
            f"--from: the network of {checkpoint} does not fit this config (there -> here: "
            f"{'; '.join(changes[:3])}). Keep its algorithm, model, spaces and "
            "normalize_observations"
        )


def _resolve(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> tuple[pyarrow.fs.FileSystem | None, str]:
    """Return the file system, or None for the local one, and the path within it."""
    text = os.fspath(path)
    if filesystem is None and "://" in text:
        try:
            filesystem, text = pyarrow.fs.FileSystem.from_uri(text)
        except (pyarrow.ArrowException, OSError) as error:
            raise InvalidArgumentError(f"cannot open {text}: {error}") from None
    if filesystem is None or isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        return None, os.path.abspath(text)
    return filesystem, text


@contextlib.contextmanager
def local_copy(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> Iterator[Path]:
    """Yield a local folder with the checkpoint: `path` itself, or a temporary download."""
    filesystem, text = _resolve(path, filesystem)
    if filesystem is None:
        yield Path(text)
        return
    with tempfile.TemporaryDirectory() as copy:
        try:
            pyarrow.fs.copy_files(text, copy, source_filesystem=filesystem)
        except OSError as error:
            raise StorageError(f"cannot read {os.fspath(path)}: {error}") from None
        yield Path(copy)


@contextlib.contextmanager
def draft_folder(
    path: str | os.PathLike[str], filesystem: pyarrow.fs.FileSystem | None
) -> Iterator[tuple[Path, str]]:
    """Yield a draft folder to fill, and the path to which the draft moves when the block ends."""
    filesystem, text = _resolve(path, filesystem)
    if filesystem is not None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder), os.fspath(path)
            pyarrow.fs.copy_files(folder, text, destination_filesystem=filesystem)
        return
    target = Path(text).resolve()
    # A folder that holds other files, or is a mount or the working directory, cannot be replaced.
    in_place = target.exists() and (
        any(target.iterdir()) or target.is_mount() or target == Path.cwd()
    )
    parent = target if in_place else target.parent
    draft = parent / f".{target.name}.{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        yield draft, text
        if in_place:
            _replace_entries(draft, target)
        else:
            files.publish(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_entries(draft: Path, target: Path) -> None:
    """Move the draft's entries into `target`.

    Our folder, with the manifest, goes last. After a crash, the old manifest's checksums then fail.
    """
    for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == checkpoints.FOLDER):
        if (target / entry.name).is_dir():
            shutil.rmtree(target / entry.name)
        files.publish(entry, target / entry.name)
