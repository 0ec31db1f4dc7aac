paper:
  summary: the settings and networks of the authors' code, from pixels (hours on a CPU)
  in_the_paper: true
  evaluation:
    default: {epsilon: 0.05}
  # Of the paper only the abstract and the introduction were consulted. The code is Ardavans/DSR.
  sources:
    n_timesteps: {source: ours, unit: steps}
    n_envs: &code {source: code}
    env_wrapper: {source: ours}
    env_kwargs.observation: {source: paper, note: the mazes are learned from pixels}
    policy: *code
    policy_kwargs.features_extractor_kwargs.convolutions: {source: code, note: the first layer has padding 1}
    learning_rate: {source: code, unit: per update}
    buffer_size: {source: code, unit: steps}
    learning_starts: {source: code, unit: steps}
    batch_size: {source: code, unit: transitions}
    gamma: {source: code, unit: per step}
    train_freq: {source: code, unit: steps per update}
    gradient_steps: *code
    target_update_interval: {source: code, unit: steps}
    exploration_initial_eps: {source: code, unit: probability}
    exploration_final_eps: {source: code, unit: probability}
    exploration_steps: {source: code, unit: steps}
    reward_interval_steps: {source: code, unit: steps}
    reward_updates: {source: code, unit: updates}
    reward_updates_decay: {source: code, unit: per burst}
    rewarded_share: {source: ours, code: 0.0, unit: probability, note: the code has 0.2 in a class that is commented out}
    successor_policy: *code
    evaluation epsilon: {source: code, unit: probability}
    evaluation episodes: {source: ours}

# The other values are the class's defaults.
PaperMaze-Small-v0: &release
  policy: CnnPolicy
  n_timesteps: 200_000
  env_kwargs: {observation: pixels}
  policy_kwargs:
    features_extractor_kwargs:
      convolutions: [[32, 8, 4, 1], [64, 4, 2, 0], [64, 3, 1, 0]]
PaperMaze-Medium-v0: *release
