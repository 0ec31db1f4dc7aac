paper:
  summary: "baseline: SB3's DDPG"
  evaluation:
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}
  sources:  # The other values are our choice.
    noise_type: &zoo {source: secondary, note: RL Zoo's tuning}
    noise_std: *zoo
    gamma: *zoo
    buffer_size: *zoo

default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000
  noise_type: normal
  noise_std: 0.1

Pendulum-v1:
  <<: *default
  n_timesteps: 20_000
  gamma: 0.98
  buffer_size: 200_000
