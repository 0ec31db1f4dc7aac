paper:
  summary: the Nature agent with batch norm and ELU, for any screen_size (not from a paper)

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari:
        screen_size: 84  # the whole screen is resized, with no crop; change it with -params screen_size:64
  policy: CnnPolicy
  n_timesteps: 50_000_000
  loss: huber
  policy_kwargs:
    activation_fn: torch.nn.ELU
    features_extractor_kwargs:
      activation_fn: torch.nn.ELU
      batch_norm: true
