"""Searches, and restores under settings that have changed."""

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from rllib_support import ppo, trace
from support import built, cartpole

import seedsched
from seedsched.rllib import with_curriculum

LEVELS = [{"env_name": "CartPole-v1", "num_levels": 20}]


def fit(space, folder, iterations, **search):
    settings = tune.RunConfig(
        storage_path=str(folder), stop={"training_iteration": iterations}, verbose=0
    )
    tuner = tune.Tuner(
        "PPO", param_space=space, run_config=settings, tune_config=tune.TuneConfig(**search)
    )
    results = tuner.fit()
    assert results.errors == []
    return list(results)


@pytest.mark.slow
def test_each_sample_gets_a_recorded_seed_that_repeats_it(tmp_path):
    results = fit(with_curriculum(ppo(), {"levels": LEVELS}), tmp_path, 2, num_samples=2)
    seeds = [result.metrics["curriculum"]["seed"] for result in results]
    assert seeds[0] != seeds[1]
    with built(with_curriculum(ppo(), cartpole(seed=seeds[0]))) as alone:
        fingerprints = trace(alone, 2)[-1]["fingerprints"]
    assert results[0].metrics["fingerprints"] == fingerprints != results[1].metrics["fingerprints"]


@pytest.mark.slow
def test_a_grid_over_options_keeps_the_users_seed(tmp_path):
    strategy = {"name": "plr", "preset": "paper", "temperature": tune.grid_search([0.1, 5.0])}
    curriculum = {"levels": [LEVELS[0] | {"num_levels": 6}], "strategy": strategy, "seed": 7}
    results = fit(with_curriculum(ppo(), curriculum), tmp_path, 4)
    results.sort(key=lambda result: result.config["curriculum"]["strategy"]["temperature"])
    sharp, flat = (result.metrics["curriculum"] for result in results)
    assert sharp["seed"] == flat["seed"] == 7
    assert sharp["effective_levels"] < 3
    assert flat["effective_levels"] > 5


@pytest.mark.slow
def test_population_based_training_mutates_options_and_hyperparameters(tmp_path):
    options = {"uniform_share": lambda: 0.9}
    mutations = {"kl_coeff": lambda: 5.0, "curriculum": {"strategy": options}}
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        metric="curriculum/train_return",
        mode="max",
        perturbation_interval=2,
        hyperparam_mutations=mutations,
        resample_probability=1.0,
        quantile_fraction=0.5,
        synch=True,
    )
    space = with_curriculum(ppo(), {"levels": LEVELS})
    results = fit(space, tmp_path, 3, num_samples=2, scheduler=scheduler)
    kept, mutated = sorted(results, key=lambda result: result.config["kl_coeff"])
    assert mutated.config["curriculum"]["strategy"]["uniform_share"] == 0.9
    assert mutated.metrics["curriculum"]["seed"] == kept.metrics["curriculum"]["seed"]
    assert mutated.metrics["curriculum"]["round"] == 3
    assert mutated.metrics["learners"]["default_policy"]["curr_kl_coeff"] >= 2.5


def test_a_restore_keeps_the_settings_that_were_changed(tmp_path):
    with built(with_curriculum(ppo(lr=0.001), cartpole())) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
    changed = ppo(lr=0.004, kl_coeff=8.0, entropy_coeff=0.03)
    curriculum = cartpole(strategy={"name": "plr", "staleness": 0.6})
    with built(with_curriculum(changed, curriculum)) as algorithm:
        with pytest.warns(seedsched.SeedschedWarning, match="staleness: 0.1 -> 0.6"):
            algorithm.restore_from_path(tmp_path)
        learned = algorithm.train()["learners"]["default_policy"]
        assert algorithm.curriculum.config.strategy == curriculum.strategy
    assert learned["default_optimizer_learning_rate"] == pytest.approx(0.004)
    assert learned["curr_entropy_coeff"] == pytest.approx(0.03)
    assert learned["curr_kl_coeff"] in (4, 8, 12)  # one adaptation from 8
