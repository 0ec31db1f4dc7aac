paper:
  summary: "baseline: SB3's DQN, in the envs and protocol of dqn2015"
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
    buffer_size: *zoo

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 10_000_000
  buffer_size: 100_000
  learning_starts: 100_000
  target_update_interval: 1000
  exploration_final_eps: 0.01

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

default:
  policy: MlpPolicy
  n_timesteps: 200_000
