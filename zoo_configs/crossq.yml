paper:
  summary: "baseline: sb3-contrib's CrossQ"
  evaluation:
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}
  sources:  # The other values are our choice.
    policy_delay: &zoo {source: secondary, note: RL Zoo's tuning}
    policy_kwargs.net_arch: *zoo

default: &default
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000

Pendulum-v1:
  <<: *default
  n_timesteps: 20_000
  learning_starts: 100
  policy_delay: 2
  policy_kwargs:
    net_arch: [256, 256]
