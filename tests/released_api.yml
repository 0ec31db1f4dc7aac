# The public interface of release 0.1.0. In a parameter list, the names after `*` are keyword-only.
parameters:
  A3C: policy env learning_rate n_workers n_steps gamma max_grad_norm ent_coef vf_coef update_route stats_window_size
    tensorboard_log policy_kwargs verbose seed device
  AdaGrad: params lr eps
  Adam: params lr betas eps weight_decay decoupled_weight_decay
  AsyncNStepQ: policy env learning_rate n_workers n_steps gamma max_grad_norm target_update_interval final_epsilons final_epsilon_chances
    exploration_initial_eps exploration_steps epsilon_resample_steps update_route stats_window_size tensorboard_log policy_kwargs
    verbose seed device
  AsyncQ: policy env learning_rate n_workers n_steps gamma max_grad_norm target_update_interval final_epsilons final_epsilon_chances
    exploration_initial_eps exploration_steps epsilon_resample_steps update_route stats_window_size tensorboard_log policy_kwargs
    verbose seed device
  AsyncSarsa: policy env learning_rate n_workers n_steps gamma max_grad_norm target_update_interval final_epsilons final_epsilon_chances
    exploration_initial_eps exploration_steps epsilon_resample_steps update_route stats_window_size tensorboard_log policy_kwargs
    verbose seed device
  Atari2013: env training * frame_skip screen_size crop_top max_pool noop_max terminal_on_life_loss
  Checkpointer: folder every_steps every_seconds trust resume_hint
  DDPG2016: policy env learning_rate buffer_size learning_starts batch_size tau gamma train_freq gradient_steps action_noise
    replay_buffer_class replay_buffer_kwargs optimize_memory_usage n_steps tensorboard_log policy_kwargs verbose seed
    device * actor_learning_rate critic_learning_rate critic_weight_decay decay_form decayed_parameters ou_theta ou_sigma
    ou_dt batch_norm batch_norm_momentum target_statistics target_networks stats_window_size update_route
  DDPGPixelTorso: observation_space features_dim convolutions activation_fn batch_norm normalized_image
  DQN2013: policy env learning_rate * train_freq exploration_starts target_network loss
  DQN2015: policy env learning_rate buffer_size learning_starts batch_size tau gamma train_freq gradient_steps replay_buffer_class
    replay_buffer_kwargs optimize_memory_usage n_steps target_update_interval exploration_fraction exploration_initial_eps
    exploration_final_eps max_grad_norm stats_window_size tensorboard_log policy_kwargs verbose seed device * exploration_steps
    exploration_starts target_update_unit target_network experience_replay loss loss_reduction held_out_states held_out_interval_steps
    update_route
  DSR: policy env learning_rate buffer_size learning_starts batch_size gamma train_freq gradient_steps target_update_interval
    exploration_initial_eps exploration_final_eps exploration_steps reward_interval_steps reward_updates reward_updates_decay
    rewarded_share successor_policy update_route stats_window_size tensorboard_log policy_kwargs verbose seed device
  DivergenceError: ''
  DoubleDQN: policy env learning_rate buffer_size learning_starts batch_size tau gamma train_freq gradient_steps replay_buffer_class
    replay_buffer_kwargs optimize_memory_usage n_steps target_update_interval exploration_fraction exploration_initial_eps
    exploration_final_eps max_grad_norm stats_window_size tensorboard_log policy_kwargs verbose seed device * exploration_steps
    exploration_starts target_update_unit target_network experience_replay loss loss_reduction held_out_states held_out_interval_steps
    update_route
  EpisodicControlAtari: env training * stack_size terminal_on_life_loss clip_reward
  Gorila: policy env learning_rate * buffer_size learning_starts batch_size gamma train_freq gradient_steps n_steps n_workers
    n_actors n_learners n_shards replay target_interval_updates exploration_initial_eps exploration_final_eps exploration_updates
    max_delay_updates outlier_stds outlier_window_updates loss max_grad_norm held_out_states held_out_interval_steps worker_cpus
    worker_gpus ray_address update_route stats_window_size tensorboard_log policy_kwargs verbose seed device _init_setup_model
  InputError: ''
  Interrupted: ''
  MFEC: policy env k gamma exploration_final_eps exploration_initial_eps exploration_steps entries_per_action eviction
    underfull exact_search_entries embedding key_size vae_steps vae_updates vae_batch_size vae_learning_rate vae_weights
    stats_window_size tensorboard_log policy_kwargs verbose seed device
  NatureAtari: env training frame_skip stack_size screen_size crop_top max_pool noop_max terminal_on_life_loss clip_reward
    max_frames sticky_actions three_action_pong blank_background
  NatureTorso: observation_space features_dim convolutions activation_fn batch_norm normalized_image
  OUNoise: shape theta sigma dt rng
  RMSProp: params lr alpha eps centered weight_decay
  RenderedPixels: env action_repeat screen_size follow
  Replay: buffer_size observation_space action_space device n_envs optimize_memory_usage handle_timeout_termination n_steps
    gamma compress
  RewardChange: goal_reward steps
  Score: mean_return std_return returns lengths protocol
  Subgoals: top
  Torso2013: observation_space features_dim convolutions activation_fn batch_norm normalized_image
  WorkerError: ''
  evaluate: model env preset episodes seed epsilon trust
  make: algo env_id preset seed * conf trust
  make_env: algo env_id preset training n_envs seed * conf trust render_mode
  register_preset: algo name config
  register_with_rl_zoo: ''
  tune: algo env_id n_trials * preset conf params space n_timesteps n_jobs ray_address seed seeds_per_trial objective
    sampler pruner n_evaluations eval_episodes recheck_trials recheck_seeds storage study_name log_folder num_threads
    trust say
  DQN2015.get_settings: self
  DQN2015.load: path env device custom_objects print_system_info force_reset trust
  DQN2015.save: self path exclude include
  DQN2015.learn: self total_timesteps callback log_interval tb_log_name reset_num_timesteps progress_bar
  DQN2015.save_replay_buffer: self path
  DQN2015.load_replay_buffer: self path truncate_last_traj trust
  MFEC.save_vae: self path
  DSR.features: self observation
  DSR.successor_map: self observation
  DSR.refit_reward: self total_timesteps callback
  DSR.subgoals: self samples repeats sharpness max_ncut min_share seed
  A3C.predict: self observation state episode_start deterministic
flags:
  train: --algo --env --preset -conf --conf-file --seed -n --n-timesteps -f --log-folder -params --hyperparams --eval-episodes
    --eval-freq --checkpoint-freq -tb --tensorboard-log --ray --gym-packages --env-kwargs --device --num-threads --trust
  resume: -n --n-timesteps --ray --gym-packages --device --num-threads --trust
  evaluate: --episodes --seed --best --gym-packages --env-kwargs --device --num-threads --trust --epsilon --json
  enjoy: --episodes --seed --best --gym-packages --env-kwargs --device --num-threads --trust --video
  presets: --algo --env --preset --gym-packages
  tune: --algo --env --preset -conf --conf-file --seed -n --n-timesteps -f --log-folder -params --hyperparams --eval-episodes
    --n-trials --n-jobs --space --storage --study-name --sampler --pruner --objective --seeds-per-trial --n-evaluations
    --recheck-trials --recheck-seeds --ray --gym-packages --env-kwargs --device --num-threads --trust
  reproduce: --seeds --envs --n-jobs --dry-run -n --n-timesteps -f --log-folder -params --hyperparams --eval-episodes
    --eval-freq --checkpoint-freq -tb --tensorboard-log --ray --gym-packages --env-kwargs --device --num-threads --trust
  report: -o --output
  zoo: ''
