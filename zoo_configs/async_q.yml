paper:
  summary: asynchronous one-step Q-learning (Mnih et al. 2016) on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # Our choice: the no-op starts of Mnih et al. 2015.
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 1_000_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}
  # The full paper was not consulted. The mail is the authors' replies as relayed by the muupan/async-rl wiki.
  sources:
    n_timesteps: {source: secondary, unit: steps of all workers, note: "the ports muupan/async-rl, PFRL, Kaixhin/Atari"}
    n_envs: {source: paper, unit: envs of each worker}
    policy: {source: secondary, note: "reading notes on the supplement: two convolutions and 256 units"}
    learning_rate: {source: secondary, unit: per update, note: "authors' mail; reading notes for the decay to 0"}
    n_workers: {source: secondary, unit: processes, note: &notes reading notes}
    n_steps: {source: secondary, unit: steps per update, note: *notes}
    gamma: {source: secondary, unit: per step, note: *notes}
    max_grad_norm: {source: secondary, unit: of the summed gradient, note: &mail "authors' mail"}
    target_update_interval: {source: secondary, unit: steps of all workers, note: "reading notes: 40,000 frames"}
    exploration_initial_eps: {source: secondary, unit: probability, note: *notes}
    final_epsilons: {source: secondary, unit: probability, note: *notes}
    final_epsilon_chances: {source: secondary, unit: probability, note: *notes}
    exploration_steps: {source: secondary, unit: steps of all workers, note: "reading notes: 4M frames"}
    epsilon_resample_steps: {source: ours, unit: steps of one worker, note: 'the text says "periodically"'}
    ent_coef: {source: secondary, note: "reading notes: 0.01, and 1e-4 for continuous actions"}
    vf_coef: {source: secondary, note: *mail}
    env_wrapper: &dqn {source: ours, note: as in the Nature DQN}
    frame_skip: {source: secondary, unit: frames per step, note: *notes}
    stack_size: {source: secondary, unit: frames, note: &port the port muupan/async-rl}
    noop_max: {source: secondary, unit: frames, note: *port}
    terminal_on_life_loss: {source: secondary, note: *port}
    clip_reward: {source: secondary, note: *mail}
    screen_size: {<<: *dqn, unit: pixels}
    max_pool: *dqn
    sticky_actions: {<<: *dqn, unit: probability per frame}
    three_action_pong: {source: ours}
    blank_background: *dqn
    evaluation epsilon: {source: ours, unit: probability}
    evaluation episodes: *dqn
  departures:
    - the summed gradient is computed when it is applied; the pseudocode in reading notes accumulates it at each step
    - the target network is copied at the first update after target_update_interval, not at its exact multiple
  domain_departures:
    - the score is from no-op starts; the published ones are from human starts, which are not public
    - the network is the supplement's; for the 57 games, reading notes name the larger one of Mnih et al. 2015

# The reference values, with the sources above. They are also the class's defaults.
atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 80_000_000
  learning_rate: lin_0.0007
  n_workers: 16
  n_steps: 5
  gamma: 0.99
  max_grad_norm: 40
  target_update_interval: 10_000
  exploration_steps: 1_000_000

# The values below are our choice.
default: &small
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_workers: 2
  learning_rate: lin_0.002
  n_steps: 64  # with few workers, a longer rollout provides the sample diversity
  target_update_interval: 2000
  exploration_steps: 50_000
  epsilon_resample_steps: 500
  policy_kwargs:
    optimizer_class: sb3_paper_algos.Adam

CartPole-v1:
  <<: *small
  n_timesteps: 250_000
  n_steps: 32
  target_update_interval: 500
  exploration_steps: 20_000
  epsilon_resample_steps: 50  # with few workers, frequent resampling provides the mix of epsilons
