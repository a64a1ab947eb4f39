"""RLlib's obsolete settings. RLlib still accepts most of these, and then ignores them."""

from __future__ import annotations

from collections.abc import Mapping

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from seedsched.migrations.rllib_keys import SUCCESSORS

# An obsolete key of `model_config`, and its successor.
MODEL_SUCCESSORS = {
    "post_fcnet_hiddens": "head_fcnet_hiddens",
    "post_fcnet_activation": "head_fcnet_activation",
}

_GONE = "RLlib's current API stack has no such setting; remove it"
_OPTIMISER = "RLlib now uses Adam, with torch's defaults; another optimiser needs your own Learner"
_TIME_LIMIT = "limit episodes in the environment: env_config.max_episode_steps, for a Gymnasium id"
_TORCH = "seedsched trains with torch; remove it"
_OFFLINE = "a curriculum neither reads nor writes offline data; remove it"
_NETWORK = "use train.model for pixels, and model_config for the rest"

# Keys with no clear successor, and what to do instead.
ADVICE = {
    **dict.fromkeys(("opt_type", "decay", "momentum", "optimizer", "adam_epsilon"), _OPTIMISER),
    **dict.fromkeys(("horizon", "soft_horizon", "no_done_at_end"), _TIME_LIMIT),
    **dict.fromkeys(
        ("use_pytorch", "eager", "eager_tracing", "eager_max_retraces", "enable_tf1_exec_eagerly"),
        _TORCH,
    ),
    **dict.fromkeys(("tf_session_args", "local_tf_session_args"), _TORCH),
    **dict.fromkeys(("q_model_config", "policy_model_config", "Q_model", "policy_model"), _NETWORK),
    **dict.fromkeys(("monitor", "render_env", "record_env"), "film a policy with seedsched replay"),
    **dict.fromkeys(("observation_space", "action_space"), "the environment gives it; remove it"),
    **dict.fromkeys(
        ("prioritized_replay", "prioritized_replay_eps", "replay_mode", "replay_sequence_length"),
        "set replay_buffer_config, whose `type` chooses the buffer",
    ),
    **dict.fromkeys(
        ("num_multi_gpu_tower_stacks", "simple_optimizer"), "use num_learners, with a GPU each"
    ),
    **dict.fromkeys(
        ("replay_proportion", "replay_buffer_num_slots", "minibatch_buffer_size"),
        "APPO reuses batches through circular_buffer_num_batches and "
        "circular_buffer_iterations_per_batch",
    ),
    **dict.fromkeys(("noisy", "sigma0", "exploration_config"), "use `explore`, or DQN's `epsilon`"),
    "clip_rewards": "use train.normalize_returns, or clip them in your environment",
    "enable_async_evaluation": "use evaluation_parallel_to_training",
    "env_task_fn": "the curriculum chooses the tasks; remove it",
    "gym_env_vectorize_mode": "seedsched makes the vector environment; remove it",
    "model": "use model_config",
    "num_aggregation_workers": "use num_aggregator_actors_per_learner",
    "observation_filter": "use normalize_observations",
    "optimization": "use actor_lr, critic_lr and alpha_lr",
    "replay_batch_size": "use train_batch_size_per_learner",
    "use_critic": "the critic is always on; remove it",
    "use_gae": "GAE is always on; lambda: 1 gives plain returns",
    "vtrace": "V-trace is always on; remove it",
    **dict.fromkeys(
        """
        action_mask_key always_attach_evaluation_results auto_wrap_old_gym_envs
        categorical_distribution_temperature checkpoint_trainable_policies_only
        compress_observations custom_async_evaluation_function enable_connectors
        export_native_model_files extra_python_environs_for_driver extra_python_environs_for_worker
        fake_sampler keep_per_episode_custom_metrics learner_queue_timeout memory
        memory_per_worker object_store_memory object_store_memory_per_worker observation_fn
        policy_map_cache policy_map_capacity policy_states_are_swappable preprocessor_pref
        remote_env_batch_wait_ms remote_worker_envs sample_async sample_collector
        sampler_perf_stats_ema_coef synchronize_filters target_worker_clipping
        timeout_s_aggregator_manager torch_compile_worker torch_compile_worker_dynamo_backend
        torch_compile_worker_dynamo_mode update_worker_filter_stats use_state_preprocessor
        use_worker_filter_stats worker_cls worker_side_prioritization
        """.split(),  # noqa: SIM905
        _GONE,
    ),
}
_OFFLINE_PREFIXES = ("input", "output", "prelearner_", "materialize_", "off_policy_", "ope_")
_OFFLINE_KEYS = ("postprocess_inputs", "shuffle_buffer_size", "actions_in_input_normalized")

# Old names that RLlib still applies in a Python config.
_STILL_APPLIED = ("num_workers", "num_cpus_for_driver", "create_env_on_driver")

# Values in a Python config that ask for what happens anyway, beyond None and the key's default.
_HARMLESS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("eager_tracing", "clip_rewards", "simple_optimizer"), (False,)),
    **dict.fromkeys(("synchronize_filters", "enable_connectors", "use_critic", "use_gae"), (True,)),
    "exploration_config": ({"type": "StochasticSampling"},),
    "num_gpus": (0,),
}


def advice(key: str, defaults: AlgorithmConfig) -> str | None:
    """Return what to use in place of `key`, or None if `key` is not obsolete."""
    if key in SUCCESSORS:
        return f"use {SUCCESSORS[key]}"
    if key.startswith(_OFFLINE_PREFIXES) or key in _OFFLINE_KEYS or "offline" in key:
        return _OFFLINE
    if key == "epsilon" and hasattr(defaults, "opt_type"):  # RMSProp's, not DQN's
        return _OPTIMISER
    return ADVICE.get(key)


def _is_harmless(key: str, value: object, defaults: AlgorithmConfig) -> bool:
    """Return whether the value asks for what happens anyway."""
    return value in (None, vars(defaults).get(key), *_HARMLESS.get(key, ()))


def ignored_in(settings: Mapping[str, object], defaults: AlgorithmConfig) -> dict[str, str]:
    """Return the settings that RLlib accepts and does not apply, each with its replacement."""
    ignored = {}
    for key, value in settings.items():
        if key in _STILL_APPLIED:
            continue
        fix = advice(key, defaults)
        if fix and not _is_harmless(key, value, defaults):
            ignored[key] = fix
    return ignored
