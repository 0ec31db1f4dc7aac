paper:
  summary: episodic control (Blundell et al. 2016) with the random projection on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # Our choice, since the paper has no protocol: the Nature DQN's, with greedy actions.
    atari: {epsilon: 0.0, episodes: 30, interval_steps: 250_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  sources:
    n_timesteps: {source: secondary, unit: steps, note: Pritzel et al. 2017 tabulate MFEC's scores at 10M frames}
    n_envs: {source: paper, note: Algorithm 1}
    policy: {source: paper, note: observations are images}
    k: {source: paper, unit: entries, note: section 4.1}
    gamma: {source: paper, unit: per step, note: section 4.1}
    exploration_initial_eps: {source: ours, unit: probability, note: unused while exploration_steps is 0}
    exploration_final_eps: {source: paper, unit: probability, note: section 4.1}
    exploration_steps: {source: paper, unit: steps, note: section 4.1 gives one constant epsilon}
    entries_per_action: {source: paper, unit: entries, note: section 4.1}
    eviction: {source: paper, note: 'section 4.1; section 2 says "updated"'}
    underfull: {source: ours}
    exact_search_entries: {source: ours, unit: entries}
    embedding: {source: ours, note: on Atari it selects the random projection of section 3}
    key_size: {source: paper, unit: numbers, note: section 4.1}
    vae_steps: {source: paper, unit: steps, note: "section 4.1: 1M frames; the text also calls them 1M observations"}
    vae_updates: {source: paper, unit: updates, note: appendix A}
    vae_batch_size: {source: paper, unit: observations, note: appendix A}
    vae_learning_rate: {source: paper, unit: per update, note: appendix A}
    env_wrapper: &dqn {source: ours, note: as in the Nature DQN}
    frame_skip: {source: paper, unit: frames per step, note: section 4.1}
    stack_size: {source: paper, unit: frames, note: "section 4.1: one 84x84 frame"}
    screen_size: {source: paper, unit: pixels, note: section 4.1}
    max_pool: *dqn
    noop_max: {source: ours, unit: frames, note: our reading of the 30 possible starts in section 4.1}
    terminal_on_life_loss: {source: ours}
    clip_reward: {source: secondary, note: "Pritzel et al. 2017: raw rewards"}
    sticky_actions: {source: paper, unit: probability per frame, note: "section 4.1: the emulator is deterministic"}
    three_action_pong: {source: ours}
    blank_background: *dqn
    evaluation epsilon: {source: ours, unit: probability}
    evaluation episodes: *dqn
  departures:
    - above exact_search_entries, the search is approximate; the paper's estimate uses the k nearest keys
  domain_departures:
    - the published scores are from Pritzel et al. 2017, whose MFEC reportedly stacked 4 frames

# The reference values, with the sources above. They are also the class's defaults.
atari:
  env_wrapper:
    - sb3_paper_algos.EpisodicControlAtari
  policy: CnnPolicy
  n_timesteps: 2_500_000
  k: 11
  gamma: 1.0
  exploration_final_eps: 0.005
  entries_per_action: 1_000_000
  key_size: 64

# The values below are our choice: the paper has none for these tasks.
default: &small
  policy: MlpPolicy
  n_timesteps: 100_000
  gamma: 0.99
  exploration_steps: 10_000

CartPole-v1:
  <<: *small
  gamma: 1.0
