"""Puts the curriculum, and all else that an exact resume needs, in an algorithm's checkpoints."""

from __future__ import annotations

import os
import secrets
import tempfile
from typing import Any

import cloudpickle
import ray
from ray.rllib.algorithms.algorithm import Algorithm

from seedsched.core import snapshot
from seedsched.core.model import differences
from seedsched.envs import engine_choice
from seedsched.envs.procgen_files import places, wheels
from seedsched.errors import SnapshotError
from seedsched.rllib import files, internals, resume, settings
from seedsched.rllib.environment import creator_of, engine_name
from seedsched.rllib.group import on_learners, on_runners
from seedsched.rllib.job import Job
from seedsched.training import checkpoints
from seedsched.training.generators import OwnGenerators

_KEY = "curriculum"


class Checkpointing(Algorithm):
    _job: Job
    _generators: OwnGenerators
    _stepping = False

    def _bind_runners(self, indices: list[int] | None = None) -> None:
        run, engine = self._job.run, settings.options_of(self.config).engine
        on_runners(self.env_runner_group, lambda runner: runner.bind(run, engine), indices)

    def system(self) -> dict[str, Any]:
        """Versions, hardware and numerical settings of the learner."""
        return self._system_on(settings.options_of(self.config).engine)

    def _system_on(self, engine: str | None) -> dict[str, Any]:
        facts = on_learners(self.learner_group, lambda learner: learner.system())[0]
        if settings.plays_procgen(self.config) and engine != "envpool" and places.find():
            facts.setdefault("procgen", wheels.VERSION)  # a fetched library is in no package
        return facts

    def _layout(self) -> dict[str, Any]:
        engines = on_runners(self.env_runner_group, lambda runner: runner.engine_name())
        return {
            "num_env_runners": self.config.num_env_runners,
            "num_envs_per_env_runner": self.config.num_envs_per_env_runner,
            "engine": next(filter(None, engines.values()), None),
            "learners": max(1, self.config.num_learners),
        }

    def _driver_pipelines(self) -> tuple[Any, Any]:
        if self.env_runner is not None:
            return internals.pipelines(self.env_runner)
        return self.env_to_module_connector, self.module_to_env_connector

    def connector_states(self) -> tuple[Any, Any]:
        """The preprocessing, merged over all runners."""
        inbound, outbound = self._driver_pipelines()
        return inbound.get_state(), outbound.get_state()

    def _curriculum_state(self) -> dict[str, Any]:
        if self._stepping:
            resume.inexact(
                ["this checkpoint is taken within an iteration; save in on_train_result instead"],
                settings.options_of(self.config).inexact,
                refuse_by_default=False,
            )
        return {
            "version": checkpoints.VERSION,
            "layout": self._layout(),
            "system": self.system(),
            "runners": on_runners(self.env_runner_group, lambda runner: runner.curriculum_state()),
            "learners": on_learners(self.learner_group, lambda learner: learner.curriculum_state()),
            "connectors": self.connector_states(),
            "generators": self._generators.state,
            "iteration": self.iteration,
            "snapshot": self._job.run.snapshot(),  # last: the runners have flushed by now
        }

    def _engine_for(self, state: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """The Procgen engine to resume on, and the layout that this job then has."""
        saved, layout = resume.engine_of(state), self._layout()
        current = settings.options_of(self.config).engine
        if saved == current or not settings.plays_procgen(self.config):
            return current, layout
        layout["engine"] = engine_name(self.config, saved)
        return engine_choice.family(layout["engine"]) or saved, layout

    def _check_state(self, state: dict[str, Any]) -> bool:
        """Refuse or warn before anything changes. True if the runners' states fit."""
        if state["version"] > checkpoints.VERSION:
            raise SnapshotError("this state is from a newer seedsched; upgrade seedsched")
        saved = snapshot.decode(state["snapshot"])["config"]
        resume.check_curriculum(saved, settings.curriculum_of(self.config).to_dict())
        choice, live = settings.options_of(self.config).inexact, settings.is_live(self.config)
        engine, layout = self._engine_for(state)
        changes = differences(state["layout"], layout)
        cure = engine_choice.cure_for(resume.engine_of(state))
        resume.inexact(
            [
                f"{change}{cure if change.startswith('engine') else ''}, "
                "so running episodes start anew"
                for change in changes
            ],
            choice,
            refuse_by_default=not live,
        )
        expected = set(range(1, state["layout"]["num_env_runners"] + 1))
        lasting = {
            "with `updates: live`, results depend on timing, and running episodes start anew": live,
            "RLlib does not save the replay buffer": self.local_replay_buffer is not None,
            "an env runner was down when the checkpoint was taken": expected
            - set(state["runners"]),
        }
        resume.inexact(
            [reason for reason, holds in lasting.items() if holds], choice, refuse_by_default=False
        )
        resume.warn_of_system(state["system"], self._system_on(engine))
        return not changes

    def _accept_any_weights(self) -> None:
        on_learners(self.learner_group, internals.accept_any_weights)
        for group in (self.env_runner_group, self.eval_env_runner_group):
            on_runners(group, internals.accept_any_weights)

    def _load_state(self, state: dict[str, Any], fits: bool) -> None:
        """Runs after RLlib's own restore, whose syncs would overwrite it."""
        self._job.restore(state["snapshot"])
        settings.prefer_engine(self.config, self._engine_for(state)[0])
        self._bind_runners()
        self._generators.state, connectors, iteration = (
            state["generators"],
            state["connectors"],
            state["iteration"],
        )
        saved = {index: ray.put(blob) for index, blob in state["runners"].items()} if fits else {}

        def load_runner(runner: Any) -> str | None:
            if (runner.worker_index or 0) in saved:
                return runner.load_curriculum_state(ray.get(saved[runner.worker_index or 0]))
            runner.load_connector_states(connectors)
            runner.reseed(iteration)
            return None

        problems = list(filter(None, on_runners(self.env_runner_group, load_runner).values()))
        for pipeline, pipeline_state in zip(self._driver_pipelines(), connectors, strict=True):
            pipeline.set_state(pipeline_state)
        learners = state["learners"]
        on_learners(self.learner_group, lambda learner: learner.load_curriculum_state(learners))
        choice = settings.options_of(self.config).inexact
        resume.inexact(problems[:1], choice, refuse_by_default=True)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if components is None and not_components is None:
            state[_KEY] = self._curriculum_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if _KEY not in state:
            super().set_state(state)
            return
        fits = self._check_state(state[_KEY])
        self._accept_any_weights()
        super().set_state(state)
        self._load_state(state[_KEY], fits)

    def get_ctor_args_and_kwargs(self) -> Any:
        """`from_checkpoint` then starts a daemon of its own, and cannot disturb a live job."""
        (config,), kwargs = super().get_ctor_args_and_kwargs()
        return (
            config | {"curriculum_options": settings.options_of(self.config).portable()},
        ), kwargs

    def save_to_path(
        self, path: Any = None, *, state: Any = None, filesystem: Any = None, **kwargs: Any
    ) -> str:
        path = path or os.path.join(tempfile.gettempdir(), f"checkpoint-{secrets.token_hex(8)}")
        stock = (
            None if state is None else {key: value for key, value in state.items() if key != _KEY}
        )
        ours = dict((state or {}).get(_KEY) or self._curriculum_state())
        # Evaluation should not need the user's callbacks, runner or learner to be importable.
        config = self.get_ctor_args_and_kwargs()[0][0] | {"env": creator_of(self.config)}
        unneeded = (
            "env_runner_cls",
            "_learner_class",
            "custom_evaluation_function",
            "evaluation_config",
        )
        config = {
            k: v for k, v in config.items() if k not in unneeded and not k.startswith("callbacks_")
        }
        with files.writing(path, filesystem) as (draft, target):
            super().save_to_path(str(draft), state=stock, **kwargs)
            (draft / checkpoints.FOLDER).mkdir()
            (draft / checkpoints.SNAPSHOT).write_bytes(ours.pop("snapshot"))
            (draft / checkpoints.TRAINER).write_bytes(cloudpickle.dumps(ours))
            policy = {"config": config, "connectors": ours["connectors"]}
            (draft / checkpoints.POLICY).write_bytes(cloudpickle.dumps(policy))
            checkpoints.write_manifest(
                draft, {key: ours[key] for key in ("iteration", "layout", "system")}
            )
        return target

    def restore_from_path(
        self, path: Any, *, component: Any = None, filesystem: Any = None, **kwargs: Any
    ) -> None:
        if component is not None:
            super().restore_from_path(path, component=component, filesystem=filesystem, **kwargs)
            return
        with files.reading(path, filesystem) as checkpoint:
            checkpoints.read_manifest(checkpoint)
            state = cloudpickle.loads((checkpoint / checkpoints.TRAINER).read_bytes())
            state["snapshot"] = (checkpoint / checkpoints.SNAPSHOT).read_bytes()
            fits = self._check_state(state)
            self._accept_any_weights()
            super().restore_from_path(str(checkpoint), **kwargs)
        self._load_state(state, fits)
