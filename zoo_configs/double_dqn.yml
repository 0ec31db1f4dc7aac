paper:
  summary: Double DQN (van Hasselt et al. 2016) on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # interval_steps is the paper's; interval_episodes is our choice.
    atari: {epsilon: 0.05, episodes: 100, interval_steps: 1_000_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  # The paper changes the target and adopts the rest from Mnih et al. 2015, whose code is the one meant here.
  sources_as_in: dqn2015
  sources:
    target_update_unit: {source: paper, note: &appendix "van Hasselt et al. 2016, appendix"}
    evaluation epsilon: {source: paper, unit: probability, note: *appendix}
    evaluation episodes: {source: paper, note: *appendix}
  departures:
    - the score is the final model's; the paper reports the best checkpoint
  domain_departures:
    - a game that reaches the frame cap is bootstrapped; in the code of Mnih et al. 2015 it is terminal

# The reference values, with the sources above. They are also the class's defaults.
atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 50_000_000
  learning_rate: 0.00025
  buffer_size: 1_000_000
  learning_starts: 50_000
  batch_size: 32
  gamma: 0.99
  train_freq: 4
  target_update_interval: 10_000
  exploration_final_eps: 0.1
  exploration_steps: 1_000_000

# The values below are our choice: the paper has none for these tasks.
default: &small
  policy: MlpPolicy
  n_timesteps: 200_000
  learning_rate: lin_0.001
  buffer_size: 100_000
  learning_starts: 1000
  batch_size: 64
  train_freq: 2
  n_steps: 3
  # Error clipping attenuates the rare terminal transitions, which are the most informative in these tasks.
  loss: squared
  target_update_interval: 250
  exploration_final_eps: 0.05
  exploration_steps: 40_000
  policy_kwargs:
    optimizer_class: sb3_paper_algos.Adam

CartPole-v1:
  <<: *small
  n_timesteps: 60_000
  learning_rate: lin_0.002
  gamma: 0.995
  n_steps: 10
  exploration_final_eps: 0.1
  exploration_steps: 10_000

Acrobot-v1:
  <<: *small
  n_timesteps: 100_000
  learning_rate: lin_0.0004
  gamma: 0.98
  target_update_interval: 120
  exploration_final_eps: 0.03

MountainCar-v0:
  <<: *small
  # The velocity observation is below 0.07 in magnitude, which slows learning unless it is rescaled.
  env_wrapper:
    - gymnasium.wrappers.RescaleObservation: {min_obs: -3, max_obs: 3}
  n_timesteps: 120_000
  learning_rate: lin_0.003  # at 0.001, about 30% of the runs never reach the goal
  gamma: 0.995
  n_steps: 10
  target_update_interval: 900
  exploration_final_eps: 0.01
  exploration_steps: 15_000

LunarLander-v3:
  <<: *small
  n_timesteps: 400_000
  train_freq: 4
  target_update_interval: 1000
  exploration_final_eps: 0.02
  exploration_steps: 100_000
  policy_kwargs:
    optimizer_class: sb3_paper_algos.Adam
    net_arch: [128, 128]
