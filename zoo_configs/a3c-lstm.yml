paper:
  summary: A3C with an LSTM after the last hidden layer
  in_the_paper: true
  sources:
    policy_kwargs.lstm_units: {source: secondary, unit: cells, note: reading notes}

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 80_000_000
  learning_rate: lin_0.0007
  policy_kwargs:
    lstm_units: 256

# Our choice. The LSTM has the size that reading notes give for continuous actions.
default:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_workers: 2
  learning_rate: lin_0.001
  n_steps: 20
  policy_kwargs:
    lstm_units: 128
    optimizer_class: sb3_paper_algos.Adam
