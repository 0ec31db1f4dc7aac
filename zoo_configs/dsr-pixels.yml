paper:
  summary: from pixels, with networks small enough for a CPU (ours)

PaperMaze-Small-v0: &small
  policy: CnnPolicy
  n_timesteps: 12_000
  env_kwargs: {observation: pixels}
  learning_rate: lin_0.002
  gamma: 0.9  # an error in the reward weights is multiplied by 1 / (1 - gamma)
  buffer_size: 100_000
  learning_starts: 2000
  batch_size: 32
  train_freq: 2
  target_update_interval: 100
  exploration_steps: 5000
  reward_interval_steps: 1000
  reward_updates: 600
  policy_kwargs:
    features_extractor_kwargs:
      convolutions: [[8, 8, 4, 0], [16, 4, 2, 0]]
      features_dim: 64
      batch_norm: true  # without it, the features collapsed on two seeds of five
    feature_size: 32
    head_arch: [64]
    decoder_channels: [32, 16, 8, 4]
    centered_decoder: true
    optimizer_class: sb3_paper_algos.Adam

PaperMaze-Medium-v0:
  <<: *small
  n_timesteps: 60_000
  gamma: 0.95
  learning_starts: 6000
  exploration_steps: 20_000
  reward_interval_steps: 3000
  reward_updates: 2000
