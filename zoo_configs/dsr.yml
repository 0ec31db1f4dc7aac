paper:
  summary: Deep Successor RL (Kulkarni et al. 2016) from vectors, with our own small networks
  domain: mazes
  papers_preset: paper
  evaluation:
    default: {epsilon: 0.0, episodes: 20, interval_steps: 3000}
  departures:
    - rewards are not clipped and the reward head has no bias; the authors' code has both
  domain_departures:
    - the maze's time limit and the score over whole episodes are our choice; the authors' code evaluates for 500 steps

# Our choice: the paper has no vector observations. dsr-paper.yml has the values of the authors' code.
PaperMaze-Small-v0: &small
  policy: MlpPolicy
  n_timesteps: 15_000
  learning_rate: lin_0.002
  buffer_size: 100_000
  learning_starts: 2000
  train_freq: 1
  target_update_interval: 100
  exploration_steps: 5000
  reward_interval_steps: 1000
  reward_updates: 1000
  policy_kwargs: &networks
    net_arch: [64]
    feature_size: 32
    head_arch: [64]
    optimizer_class: sb3_paper_algos.Adam

PaperMaze-Medium-v0: &medium
  <<: *small
  n_timesteps: 50_000
  learning_starts: 6000
  exploration_steps: 20_000
  reward_interval_steps: 3000
  reward_updates: 2000

# For subgoal extraction: the successor map of a random policy.
PaperMaze-Rooms-v0:
  <<: *medium
  n_timesteps: 30_000
  gamma: 0.95
  successor_policy: random

default:
  <<: *medium
  n_timesteps: 100_000
