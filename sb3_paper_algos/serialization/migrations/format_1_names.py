"""The names in format 1, which stored attributes under their own names, and those that they have in format 2."""

from typing import NamedTuple


class Family(NamedTuple):
    """The stored names of a group of algorithms.

    :param markers: The attributes by which a checkpoint is recognized, since it may name a user's subclass.
    :param settings: The constructor's keywords, except ``_COMMON_SETTINGS``.
    :param fields: Attribute -> stored name, in models and checkpoints.
    :param checkpoint_fields: Attribute -> stored name, in checkpoints only.
    """

    markers: str
    settings: str
    fields: dict[str, str]
    checkpoint_fields: dict[str, str]

    def list_settings(self) -> list[str]:
        return f"{_COMMON_SETTINGS} {self.settings}".split()


_COMMON_SETTINGS = "gamma stats_window_size tensorboard_log policy_kwargs verbose seed"
_REPLAY = "learning_rate buffer_size learning_starts batch_size train_freq gradient_steps update_route"
_REPLAY_OPTIONS = "tau replay_buffer_class replay_buffer_kwargs optimize_memory_usage n_steps"
_EPSILON = "exploration_initial_eps exploration_final_eps"
_Q_LEARNING = f"{_REPLAY} {_EPSILON} max_grad_norm loss held_out_states held_out_interval_steps"
_ASYNC = "learning_rate n_workers n_steps max_grad_norm update_route"
_ASYNC_FIELDS = {"target_copies": "target_update_count", "_own_steps": "worker_step_count"}
_DQN_FIELDS = {
    "exploration_rate": "exploration_rate",
    "_exploration_horizon": "exploration_horizon",
    "_target_clock": "target_update_counter",
}

GORILA = Family(
    "stale_gradients",
    f"{_Q_LEARNING} n_steps n_workers n_actors n_learners n_shards replay target_interval_updates exploration_updates "
    "max_delay_updates outlier_stds outlier_window_updates worker_cpus worker_gpus",
    _DQN_FIELDS
    | {"server_updates": "server_update_count", "target_copies": "target_update_count"}
    | {"gradients": "gradient_count", "outliers": "outlier_count", "stale_gradients": "stale_gradient_count"},
    {"held_out": "held_out_states", "guard": "outlier_filter"},
)
DQN = Family(
    "_target_clock",
    f"{_Q_LEARNING} {_REPLAY_OPTIONS} target_update_interval exploration_fraction exploration_steps "
    "exploration_starts target_update_unit target_network experience_replay loss_reduction",
    _DQN_FIELDS,
    {"held_out": "held_out_states"},
)
MFEC = Family(
    "vae_is_fitted",
    f"{_EPSILON} k exploration_steps entries_per_action eviction underfull exact_search_entries embedding key_size "
    "vae_steps vae_updates vae_batch_size vae_learning_rate vae_weights",
    {"vae_is_fitted": "vae_is_fitted", "_exact_matches": "exact_match_count", "_actions_taken": "action_count"},
    {"_episodes": "open_episodes", "_memos": "neighbor_caches", "_pretraining": "vae_pretraining"},
)
DSR = Family(
    "_bursts",
    f"{_REPLAY} {_EPSILON} target_update_interval exploration_steps reward_interval_steps reward_updates "
    "reward_updates_decay rewarded_share successor_policy",
    {"_bursts": "reward_phase_count"},
    {},
)
ASYNC_Q = Family(
    "_own_steps _next_action",
    f"{_ASYNC} target_update_interval final_epsilons final_epsilon_chances exploration_initial_eps exploration_steps "
    "epsilon_resample_steps",
    _ASYNC_FIELDS | {"final_epsilon": "final_epsilon", "_next_action": "next_action"},
    {"_rollout": "rollout"},
)
A3C = Family(
    "_own_steps _memory",
    f"{_ASYNC} ent_coef vf_coef",
    _ASYNC_FIELDS | {"_memory": "lstm_state"},
    {"_rollout": "rollout"},
)
DDPG = Family(
    "ou_theta",
    f"{_REPLAY} {_REPLAY_OPTIONS} action_noise actor_learning_rate critic_learning_rate critic_weight_decay decay_form "
    "decayed_parameters ou_theta ou_sigma ou_dt batch_norm batch_norm_momentum target_statistics target_networks",
    {},
    {},
)
# A user's algorithm that derives from one of the base classes has the keywords of SB3's `OffPolicyAlgorithm`.
_SB3 = (
    f"learning_rate buffer_size learning_starts batch_size train_freq gradient_steps {_REPLAY_OPTIONS} action_noise "
    "use_sde sde_sample_freq use_sde_at_warmup"
)
ASYNC_BASE = Family("_own_steps _rollout", _SB3, _ASYNC_FIELDS, {"_rollout": "rollout"})
BASE = Family("", _SB3, {}, {})
# A checkpoint's family is the first whose markers it has.
FAMILIES = {
    "Gorila": GORILA,
    **dict.fromkeys(("DQN2013", "DQN2015", "DoubleDQN"), DQN),
    "MFEC": MFEC,
    "DSR": DSR,
    **dict.fromkeys(("AsyncQ", "AsyncSarsa", "AsyncNStepQ"), ASYNC_Q),
    "A3C": A3C,
    "DDPG2016": DDPG,
    "AsyncAlgorithm": ASYNC_BASE,
    **dict.fromkeys(("ReplayAlgorithm", "Replicated", "CollectingAlgorithm"), BASE),
}

COMMON_FIELDS = {
    "num_timesteps": "step_count",
    "_episode_num": "episode_count",
    "_n_updates": "update_count",
    "_current_progress_remaining": "progress_remaining",
    "_last_obs": "last_obs",
    "_last_original_obs": "last_original_obs",
    "_last_episode_starts": "last_episode_starts",
    "ep_info_buffer": "episode_infos",
    "ep_success_buffer": "episode_successes",
    "generators": "generators",
}
MODEL_FILE_FIELDS = {
    "policy_class": "policy",
    "observation_space": "observation_space",
    "action_space": "action_space",
    "n_envs": "n_envs",
    "_total_timesteps": "total_step_count",
    "_num_timesteps_at_start": "start_step",
    "start_time": "start_time",
    "origin": "run_metadata",
    "n_timesteps": "preset_step_count",
    "normalizer_state": "observation_transforms",
}

REPLAY_COLUMNS = {name: name for name in ("actions", "rewards", "dones", "timeouts")} | {"ends": "sequence_ends"}
FRAME_STORE_FIELDS = {
    "page_frames": "frames_per_page",
    "pages": "pages",
    "last_use": "page_last_use",
    "frames_added": "frame_count",
    "rows_added": "row_count",
    "ids": "frame_ids",
}
OU_NOISE_FIELDS = {"theta": "theta", "sigma": "sigma", "dt": "dt", "rng": "generator", "state": "value"}
OUTLIER_FILTER_FIELDS = {"count": "loss_count", "mean": "loss_mean", "variance": "loss_variance"}
NEIGHBOR_CACHE_FIELDS = {name: name for name in ("digests", "table_lengths", "rows", "distances")}
PRETRAINING_FIELDS = {
    "observations": "observations",
    "collected": "observation_count",
    "updates_done": "update_count",
    "optimizer": "optimizer",
}
ROLLOUT_ARRAYS = ("obs", "action", "reward", "discount", "valid", "length", "lstm_state")
