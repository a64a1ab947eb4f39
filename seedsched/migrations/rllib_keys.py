"""The keys that RLlib has renamed. Stored configs get the new keys; new configs must use them."""

from __future__ import annotations

# An obsolete key, and its one clear successor.
SUCCESSORS = {
    "buffer_size": "replay_buffer_config.capacity",
    "collect_metrics_timeout": "metrics_episode_collection_timeout_s",
    "create_env_on_driver": "create_env_on_local_worker",
    "custom_resources_per_worker": "custom_resources_per_env_runner",
    "delay_between_worker_restarts_s": "delay_between_env_runner_restarts_s",
    "entropy_coeff_schedule": "entropy_coeff",
    "evaluation_num_episodes": "evaluation_duration",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "hiddens": "model_config.head_fcnet_hiddens",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "lr_schedule": "lr",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "max_requests_in_flight_per_aggregator_worker": "max_requests_in_flight_per_aggregator_actor",
    "max_requests_in_flight_per_sampler_worker": "max_requests_in_flight_per_env_runner",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "min_iter_time_s": "min_time_s_per_iteration",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "min_train_timesteps_per_reporting": "min_train_timesteps_per_iteration",
    "num_consecutive_worker_failures_tolerance": "num_consecutive_env_runner_failures_tolerance",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus": "num_gpus_per_learner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_learner_workers": "num_learners",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_workers": "num_env_runners",
    "prioritized_replay_alpha": "replay_buffer_config.alpha",
    "prioritized_replay_beta": "replay_buffer_config.beta",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "recreate_failed_workers": "restart_failed_env_runners",
    "sample_batch_size": "rollout_fragment_length",
    "sgd_minibatch_size": "minibatch_size",
    "shuffle_sequences": "shuffle_batch_per_epoch",
    "target_update_frequency": "target_network_update_freq",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "validate_workers_after_construction": "validate_env_runners_after_construction",
    "vf_share_layers": "model_config.vf_share_layers",
    "worker_health_probe_timeout_s": "env_runner_health_probe_timeout_s",
    "worker_restore_timeout_s": "env_runner_restore_timeout_s",
}


# RLlib itself applied these obsolete keys, even when seedsched ignored the others.
_APPLIED_BY_RLLIB = ("num_workers", "num_cpus_for_driver", "create_env_on_driver")


def renamed(settings: dict[str, object], were_applied: bool) -> dict[str, object]:
    """Return a stored `train.config`, with the settings that took effect under today's names.

    `were_applied` says whether the release that stored the config applied obsolete keys.
    """
    upgraded = {key: value for key, value in settings.items() if key not in SUCCESSORS}
    for key in settings.keys() & SUCCESSORS.keys():
        value = settings[key]
        is_unset = value is None or (key == "num_gpus" and value == 0)
        took_effect = were_applied or key in _APPLIED_BY_RLLIB
        if is_unset or not took_effect:
            continue
        successor = SUCCESSORS[key]
        if "." in successor:
            section_name, inner_key = successor.split(".")
            section = upgraded.get(section_name)
            if not isinstance(section, dict):
                section = {}
            upgraded[section_name] = section | {inner_key: value}
        else:
            upgraded[successor] = value
    return upgraded
