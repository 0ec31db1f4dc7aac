# Deliberately poor starting points, for the tuning results in docs/tuning.md.
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 40_000
  learning_rate: lin_0.00003
  gamma: 0.95
  learning_starts: 1000
  train_freq: 2
  target_update_interval: 20_000
  exploration_steps: 1_000_000
  policy_kwargs: {optimizer_class: sb3_paper_algos.Adam}

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 12_000
  learning_starts: 3000
  actor_learning_rate: 0.00003
  critic_learning_rate: 0.0001
  batch_norm: false
  policy_kwargs: {net_arch: [64, 64]}
