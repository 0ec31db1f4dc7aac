paper:
  summary: the Nature agent (Mnih et al. 2015) on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # interval_steps is that of the authors' code; interval_episodes is our choice.
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 250_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  sources:  # The code is google-deepmind/dqn.
    n_timesteps: {source: paper, unit: steps, note: 'Nature Methods: 50M "frames", which the code counts as steps'}
    n_envs: &algorithm {source: paper, note: Nature Algorithm 1}
    policy: {source: paper, note: "Nature Methods: three convolutions and 512 units"}
    learning_rate: {source: paper, unit: per update, note: &table Nature Extended Data Table 1}
    buffer_size: {source: paper, unit: steps, note: *table}
    learning_starts: {source: paper, unit: steps, note: *table}
    batch_size: {source: paper, unit: transitions, note: *table}
    gamma: {source: paper, unit: per step, note: *table}
    train_freq: {source: paper, unit: steps per update, note: *table}
    gradient_steps: *algorithm
    n_steps: *algorithm
    tau: *algorithm
    target_network: *algorithm
    target_update_interval: {source: paper, unit: see target_update_unit, note: *table}
    target_update_unit: {source: code, paper: updates, note: the authors' code counts steps}
    exploration_initial_eps: {source: paper, unit: probability, note: *table}
    exploration_final_eps: {source: paper, unit: probability, note: *table}
    exploration_steps: {source: paper, unit: steps, note: *table}
    exploration_starts: {source: code, paper: 0, unit: step, note: the authors' code starts after the warm-up}
    experience_replay: *algorithm
    loss: {source: paper, note: "Nature Methods: the error is clipped to [-1, 1]"}
    loss_reduction: {source: code}
    env_wrapper: {source: code}
    frame_skip: {source: paper, unit: frames per step, note: *table}
    stack_size: {source: paper, unit: frames, note: *table}
    screen_size: {source: paper, unit: pixels, note: &methods Nature Methods}
    max_pool: {source: paper, note: *methods}
    noop_max: {source: paper, unit: frames, note: Nature Extended Data Table 1; the unit is the code's}
    terminal_on_life_loss: {source: paper, note: *methods}
    clip_reward: {source: paper, note: *methods}
    sticky_actions: {source: code, unit: probability per frame}
    three_action_pong: {source: paper, code: true, note: "Nature Methods: 4 to 18 actions"}
    blank_background: {source: code}
    evaluation epsilon: {source: paper, unit: probability, note: *methods}
    evaluation episodes: {source: paper, note: *methods}
  departures:
    - the score is the final model's; the authors' code keeps the best checkpoint
  domain_departures:
    - periodic evaluation plays a fixed number of games; the authors' code plays 125,000 steps
    - a game that reaches the frame cap is bootstrapped; in the authors' code it is terminal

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

PaperMaze-Small-v0: &maze
  <<: *small
  n_timesteps: 15_000
  train_freq: 1
  n_steps: 1
  target_update_interval: 100
  exploration_final_eps: 0.1
  exploration_steps: 5000

PaperMaze-Medium-v0:
  <<: *maze
  n_timesteps: 50_000
  exploration_steps: 20_000
