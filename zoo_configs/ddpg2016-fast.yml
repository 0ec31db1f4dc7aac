paper:
  summary: the best score that we found for the time taken, on MuJoCo (departs from the paper)

# Measured on HalfCheetah alone. It is close to the re-tuned DDPG of Fujimoto et al. 2018, with smaller layers, larger
# batches, half as many updates and a decaying learning rate.
default:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  learning_starts: 10_000
  learning_rate: lin_0.001
  critic_weight_decay: 0.0
  batch_norm: false
  batch_size: 256
  train_freq: 2
  tau: 0.01
  # With ou_theta=1 the noise is uncorrelated Gaussian noise.
  ou_theta: 1.0
  ou_sigma: 0.1
  policy_kwargs:
    net_arch: {pi: [128, 128], qf: [256, 256]}
    action_layer: 1
