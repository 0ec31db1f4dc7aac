paper:
  summary: asynchronous advantage actor-critic (Mnih et al. 2016) on Atari; our own values on other tasks
  domain: Atari
  evaluation:
    # Our choice: the no-op starts of Mnih et al. 2015.
    atari: {epsilon: 0.0, sampled: true, episodes: 30, interval_steps: 1_000_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}
  sources_as_in: async_q
  continuous_action_sources:
    policy_kwargs.lstm_units:
      source: ours
      secondary: 128
      unit: cells
      note: reading notes give an LSTM after 200 ReLU units for continuous actions
  domain_departures:
    - the score is from no-op starts; the published ones are from human starts, which are not public
    - the network is the supplement's; for the 57 games, reading notes name the larger one of Mnih et al. 2015

# The reference values, with the sources in async_q.yml. They are also the class's defaults.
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

# The values below are our choice.
default: &small
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_workers: 2
  learning_rate: lin_0.001
  n_steps: 50  # with few workers, a longer rollout provides the sample diversity
  max_grad_norm: 10
  policy_kwargs:
    net_arch: [64, 64]
    activation_fn: torch.nn.Tanh
    share_features_extractor: false
    optimizer_class: sb3_paper_algos.Adam

CartPole-v1:
  <<: *small
  n_timesteps: 200_000
  ent_coef: 0.0

InvertedPendulum-v5:
  <<: *small
  n_timesteps: 200_000
