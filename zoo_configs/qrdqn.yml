paper:
  summary: "baseline: sb3-contrib's QR-DQN, in the envs and protocol of dqn2015"
  evaluation:
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 250_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  sources:  # The other values are our choice.
    learning_rate: &zoo {source: secondary, note: RL Zoo's tuning}
    batch_size: *zoo
    learning_starts: *zoo
    target_update_interval: *zoo
    train_freq: *zoo
    gradient_steps: *zoo
    exploration_fraction: *zoo
    exploration_final_eps: *zoo
    policy_kwargs.net_arch: *zoo
    policy_kwargs.n_quantiles: *zoo

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 10_000_000
  buffer_size: 100_000  # our choice: SB3's replay buffer would take 56 GB for its default of 1M
  learning_starts: 50_000
  exploration_fraction: 0.025

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 50_000
  learning_rate: 0.0023
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs:
    net_arch: [256, 256]
    n_quantiles: 10

default:
  policy: MlpPolicy
  n_timesteps: 200_000
