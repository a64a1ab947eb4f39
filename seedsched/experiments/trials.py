"""A comparison's trials, one for each strategy and seed, and the summary of their results."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seedsched import files
from seedsched.config.config import ConfigFile, EvaluationConfig, learns_from_sweeps
from seedsched.config.yaml_file import Document
from seedsched.core.games import GAMES
from seedsched.errors import ConfigError, RunExistsError
from seedsched.evaluation.results import Evaluation
from seedsched.experiments.labels import split_by_release
from seedsched.experiments.ranking import Result
from seedsched.experiments.summary import Comparison, compare, possible_returns
from seedsched.logs.run_folder import RunFolder

_RESULT = "result.json"
_SUMMARY = "summary.json"
# The keys of a pool whose values fit only that pool's game.
_GAME_SPECIFIC_KEYS = ("return_range", "success_return", "columns", "features")


@dataclass(frozen=True)
class ComparedRun:
    """One trial of a comparison: a run of one strategy with one seed."""

    strategy: str
    seed: int
    file: ConfigFile
    folder: Path
    game: str = ""  # if the comparison has several

    def __str__(self) -> str:
        return f"{self.game} {self.strategy} seed {self.seed}".lstrip()

    def is_finished(self) -> bool:
        """Return whether the folder was trained with this config, and evaluated at its end."""
        path = self.folder / _RESULT
        if not path.exists():
            return False
        saved = json.loads(path.read_text())
        steps = RunFolder(self.folder).steps_logged()
        at_end = len(steps) > 0 and saved["env_steps"] == steps[-1]
        return at_end and ConfigFile.from_dict(saved["config"]) == self.file

    def finish(self, evaluation: Evaluation, env_steps: int) -> None:
        result = {"config": self.file.to_dict(), "env_steps": env_steps, **evaluation.to_dict()}
        files.write_atomically(self.folder / _RESULT, json.dumps(result).encode())

    def check_length(self) -> None:
        """Refuse a folder that was trained for longer than the config now allows."""
        steps = RunFolder(self.folder).steps_logged()
        if len(steps) > 1 and self.file.train.is_over(len(steps) - 1, steps[-2]):
            raise RunExistsError(
                f"{self.folder} was trained for {len(steps)} iterations ({steps[-1]:,} steps), "
                "which is longer than the config now says, so it would be no fair comparison. "
                "Restore the length, or choose another --out"
            )


def _split(strategy: str) -> tuple[str, list[str]]:
    """Split "name:option=value:..." into the name and the options."""
    name, *options = strategy.split(":")
    if options and "=" not in options[0]:  # module:Class
        name = f"{name}:{options.pop(0)}"
    return name, options


def strategy_of(text: str) -> dict[str, object]:
    """Return a config's `strategy`, given a name and then any `:option=value`."""
    name, options = _split(text)
    pairs = [option.partition("=") for option in options]
    if not all(value.strip() for _, _, value in pairs):
        raise ConfigError(f"{text}: write each option as :option=value, as in plr:staleness=0.5")
    return {"name": name} | {key: Document(f"{value}\n", text).data for key, _, value in pairs}


def load_arm(path: Path, strategy: str, seed: int, overrides: Sequence[str] = ()) -> ConfigFile:
    """Load one arm's config. A strategy is a name, then any `:option=value`."""
    base = ConfigFile.load(path, overrides)
    name, options = _split(strategy)
    changes = [f"curriculum.seed={seed}", f"train.config.seed={seed}"]
    if name != base.curriculum.strategy.name:
        changes.append(f"curriculum.strategy={json.dumps(name)}")
    changes += [f"curriculum.strategy.{option}" for option in options]
    if base.train.sweep and not learns_from_sweeps(
        name
    ):  # a sweep would change nothing in this arm
        changes.append("train.sweep=null")
    if base.train.evaluation is None:
        changes.append(f"train.evaluation.every={EvaluationConfig().every}")
    return ConfigFile.load(path, [*overrides, *changes])


def on_game(file: ConfigFile, game: str) -> ConfigFile:
    """Return the config with all its levels in another Procgen game."""
    data = file.to_dict()
    evaluation = data["train"]["evaluation"] or {}
    held_out_pools = evaluation.get("levels") or ()
    pools = [*data["curriculum"]["levels"], *held_out_pools]
    config_games = {pool["env_name"] for pool in pools}
    if len(config_games) > 1 or not config_games <= GAMES.keys():
        names = ", ".join(sorted(config_games))
        raise ConfigError(f"--games replaces the config's one Procgen game, but it has {names}")
    for pool in pools:
        specific_keys = [key for key in _GAME_SPECIFIC_KEYS if pool.get(key) is not None]
        if specific_keys and game not in config_games:
            raise ConfigError(
                f"the config's {specific_keys[0]} is of {pool['env_name']}, and would be wrong for "
                f"{game}. Remove it, or compare each game with a config of its own"
            )
        pool["env_name"] = game
    return dataclasses.replace(ConfigFile.from_dict(data), folder=file.folder)


def list_trials(
    path: Path,
    strategies: Sequence[str],
    seeds: Sequence[int],
    out: Path,
    overrides: Sequence[str],
    games: Sequence[str] = (),
) -> list[ComparedRun]:
    """Return the trials by seed, so that a comparison that is cut short is still balanced."""
    folders = [folder_name(strategy) for strategy in strategies]
    if not strategies or len(set(folders)) < len(folders):
        raise ConfigError("--strategies should list each strategy once, such as uniform,plr")
    if not games:
        games = [""]  # the config's own levels, with no folder for the game
    trials = []
    for seed, strategy in itertools.product(seeds, strategies):
        file = load_arm(path, strategy, seed, overrides)
        for game in games:
            game_file = on_game(file, game) if game else file
            folder = out.absolute() / game / folder_name(strategy) / f"seed_{seed}"
            trials.append(ComparedRun(strategy, seed, game_file, folder, game))
    for trial in trials:
        trial.check_length()
    _check_same_defaults(trials)
    for game in games:
        _check_may_overwrite(out / game / _SUMMARY)
    return trials


def folder_name(strategy: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", strategy)


def _check_may_overwrite(path: Path) -> None:
    """Refuse to replace a `summary.json` that `compare` did not write."""
    try:
        entries = json.loads(path.read_bytes()).values()
        is_from_compare = all("returns" in entry for entry in entries)
    except (FileNotFoundError, NotADirectoryError):
        return
    except (OSError, ValueError, TypeError, AttributeError):
        is_from_compare = False
    if not is_from_compare:
        raise RunExistsError(f"compare would overwrite your own {path}; choose another --out")


def _check_same_defaults(trials: Sequence[ComparedRun]) -> None:
    """Refuse to mix new runs with resumed ones, which keep settings that the file leaves out."""
    folders = [RunFolder(trial.folder) for trial in trials]
    records = [folder.record() for folder in folders if folder.holds_run()]
    stored = [record["config"]["train"].get("config", {}) for record in records]
    for settings in stored:
        for key, value in settings.items():
            in_every_trial = len(stored) == len(trials) and all(key in other for other in stored)
            if key not in trials[0].file.train.config and not in_every_trial:
                raise ConfigError(
                    f"some runs of this study were trained with {key}: {value}, which the file "
                    "leaves out. Add that line to train.config, or choose another --out"
                )


def write_summary(trials: Sequence[ComparedRun], out: Path) -> dict[str, Comparison]:
    """Write `summary.json`, once every trial has its result."""
    runs: dict[str, list[Result]] = {}
    labels = split_by_release(
        [(trial.strategy, RunFolder(trial.folder).record()) for trial in trials]
    )
    for trial, label in zip(trials, labels, strict=True):
        folder = RunFolder(trial.folder)
        last = folder.evaluations.last()
        assert last is not None
        runs.setdefault(label, []).append(Result.read(folder, trial.seed, last.figures))
    summary = compare(runs, possible_returns(trials[0].file.to_dict()))
    files.write_atomically(out / _SUMMARY, json.dumps(summary, indent=1).encode())
    return summary
