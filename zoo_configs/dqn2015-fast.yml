paper:
  summary: the best score that we found for the time taken, on Pong (departs from the paper)

# Measured on Pong alone. These values are our choice; `sb3-paper presets` lists the reference values beside them.
atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari:
        screen_size: [68, 52]
        crop_top: 11  # the playing area, without the score
        blank_background: true  # without it, a trial had learned nothing after 80,000 steps
        three_action_pong: true
  policy: CnnPolicy
  n_timesteps: 2_400_000
  learning_rate: lin_0.0005
  buffer_size: 400_000
  learning_starts: 5000
  batch_size: 64
  gamma: 0.98
  train_freq: 4
  n_steps: 4
  target_update_interval: 1000
  # Higher than the evaluation epsilon of 0.05, so that the policy is robust to random actions.
  exploration_final_eps: 0.15
  exploration_steps: 40_000
  policy_kwargs:
    features_extractor_class: sb3_paper_algos.Torso2013
    features_extractor_kwargs: {convolutions: [[32, 8, 4, 0], [32, 4, 2, 0]]}
    optimizer_class: sb3_paper_algos.Adam
