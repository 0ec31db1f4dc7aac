paper:
  summary: the first DQN (Mnih et al. 2013) on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # interval_steps is the paper's epoch of 50,000 updates; interval_episodes is our choice.
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 50_000, interval_episodes: 5}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  sources:  # No code was released.
    n_timesteps: {source: paper, unit: steps, note: 'section 5: 10M "frames", which we read as steps'}
    n_envs: &algorithm {source: paper, note: Algorithm 1}
    policy: {source: paper, note: "section 4.1: two convolutions and 256 units"}
    learning_rate: {source: ours, unit: per update, note: &nature as in the Nature agent}
    buffer_size: {source: paper, unit: steps, note: 'section 5: 1M "frames", which we read as steps'}
    learning_starts: {source: ours, unit: steps, note: *nature}
    batch_size: {source: paper, unit: transitions, note: section 5}
    gamma: {source: ours, unit: per step, note: *nature}
    train_freq: {source: paper, unit: steps per update, note: Algorithm 1}
    gradient_steps: *algorithm
    n_steps: *algorithm
    experience_replay: *algorithm
    target_network: *algorithm
    target_update_interval: &unused {source: ours, note: unused without a target network}
    target_update_unit: *unused
    tau: *unused
    exploration_initial_eps: {source: paper, unit: probability, note: section 5}
    exploration_final_eps: {source: paper, unit: probability, note: section 5}
    exploration_steps: {source: paper, unit: steps, note: 'section 5: 1M "frames", which we read as steps'}
    exploration_starts: {source: paper, unit: step, note: section 5}
    loss: *algorithm
    loss_reduction: {source: ours, note: *nature}
    env_wrapper: {source: ours, note: "section 4.1, with the Nature agent's grayscale and resizing"}
    frame_skip: {source: paper, unit: frames per step, note: "section 5: 4, but 3 in Space Invaders"}
    stack_size: {source: paper, unit: frames, note: section 4.1}
    screen_size: {source: paper, unit: pixels, note: section 4.1}
    crop_top: {source: secondary, unit: pixels, note: spragunr/deep_q_rl}
    max_pool: &unmentioned {source: ours, note: the text does not mention it}
    noop_max: {<<: *unmentioned, unit: frames}
    terminal_on_life_loss: *unmentioned
    clip_reward: {source: paper, note: section 5}
    sticky_actions: {<<: *unmentioned, unit: probability per frame}
    three_action_pong: {source: paper, note: 4 to 18 actions}
    blank_background: *unmentioned
    evaluation epsilon: {source: paper, unit: probability, note: section 5}
    evaluation episodes: {source: ours, note: *nature}
  domain_departures:
    - the score is over whole games of at most 18,000 frames; the paper evaluates for a fixed number of steps

# The reference values, with the sources above. They are also the class's defaults.
atari:
  env_wrapper:
    - sb3_paper_algos.Atari2013
  policy: CnnPolicy
  n_timesteps: 10_000_000
  buffer_size: 1_000_000
  batch_size: 32
  train_freq: 1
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
