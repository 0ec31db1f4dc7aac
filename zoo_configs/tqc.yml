paper:
  summary: "baseline: sb3-contrib's TQC"
  evaluation:
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}
  sources:  # The other values are our choice.
    learning_rate: &zoo {source: secondary, note: RL Zoo's tuning}

default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000

Pendulum-v1:
  <<: *default
  n_timesteps: 20_000
  learning_starts: 100
  learning_rate: 0.001
