paper:
  summary: Gorila DQN (Nair et al. 2015) on Atari, for a cluster; our own values on other tasks
  domain: Atari
  evaluation:
    # No-op starts. The intervals are our choice.
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 5_000_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  # The full paper was not consulted, and no code by its authors is known.
  sources:
    n_timesteps: {source: ours, unit: steps of all actors, note: reading notes give up to 6 days}
    n_envs: {source: secondary, unit: envs of each actor, note: &algorithm reading notes on Algorithm 1}
    policy: {source: secondary, note: "reading notes: DQN's network"}
    n_workers: {source: secondary, unit: bundles, note: &notes reading notes}
    n_shards: {source: secondary, unit: processes, note: reading notes; Mnih et al. 2016 say 30}
    replay: {source: secondary, note: "reading notes: bundled mode"}
    buffer_size: {source: secondary, unit: steps of each actor, note: *notes}
    train_freq: {source: secondary, unit: steps per gradient, note: *algorithm}
    gradient_steps: {source: secondary, note: *algorithm}
    n_steps: {source: secondary, note: *algorithm}
    target_interval_updates: {source: secondary, unit: server updates, note: *notes}
    exploration_initial_eps: {source: secondary, unit: probability, note: *notes}
    exploration_final_eps: {source: secondary, unit: probability, note: *notes}
    loss: {source: secondary, note: *algorithm}
    env_wrapper: &dqn {source: ours, note: as in the Nature DQN}
    exploration_updates: {<<: *dqn, unit: server updates}
    learning_starts: {<<: *dqn, unit: steps of each actor}
    batch_size: {<<: *dqn, unit: transitions}
    gamma: {<<: *dqn, unit: per step}
    learning_rate: {source: ours, unit: per update, note: torch's default for AdaGrad}
    max_delay_updates: {source: ours, unit: server updates, note: ten for each learner}
    outlier_stds: {source: ours, unit: standard deviations, note: 'the text says "several"'}
    outlier_window_updates: {source: ours, unit: gradients of one learner}
    worker_cpus: {source: ours}
    worker_gpus: {source: ours}
    frame_skip: {<<: *dqn, unit: frames per step}
    stack_size: {<<: *dqn, unit: frames}
    screen_size: {source: secondary, unit: pixels, note: *notes}
    max_pool: *dqn
    noop_max: {<<: *dqn, unit: frames}
    terminal_on_life_loss: *dqn
    clip_reward: *dqn
    sticky_actions: {<<: *dqn, unit: probability per frame}
    three_action_pong: {source: ours}
    blank_background: *dqn
    evaluation epsilon: {source: secondary, unit: probability, note: van Hasselt et al. 2016}
    evaluation episodes: *dqn
  departures:
    - an actor in its own process pulls the weights at least every 64 steps; in reading notes it does at every step
    - a bundle in the calling process acts on the weights after its last gradient; in reading notes, on those before
  domain_departures:
    - the run ends after n_timesteps; the published runs ended after a time, of up to 6 days

# The reference values, with the sources above. They are also the class's defaults.
atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 500_000_000
  # From reading notes.
  n_workers: 100
  n_shards: 31
  buffer_size: 1_000_000
  train_freq: 1
  target_interval_updates: 60_000
  exploration_final_eps: 0.1
  # Our choice.
  exploration_updates: 1_000_000
  learning_rate: 0.01
  learning_starts: 50_000
  batch_size: 32
  gamma: 0.99
  outlier_stds: 3.0

# The values below are our choice.
default: &small
  policy: MlpPolicy
  n_timesteps: 300_000
  n_workers: 2
  n_shards: 1
  learning_rate: lin_0.05
  buffer_size: 100_000
  learning_starts: 1000
  # Each gradient takes two messages, independent of the batch size.
  train_freq: 8
  batch_size: 256
  n_steps: 3
  target_interval_updates: 60
  exploration_updates: 5000

CartPole-v1:
  <<: *small
  n_timesteps: 50_000
  learning_rate: lin_0.1
  target_interval_updates: 30
  gamma: 0.995
  n_steps: 10
  exploration_updates: 1500
