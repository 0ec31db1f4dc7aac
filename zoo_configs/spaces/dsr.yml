learning_rate: {low: 1.0e-4, high: 5.0e-3, log: true}
target_update_interval: {low: 50, high: 5000, log: true}
reward_updates: {low: 200, high: 6000, log: true}
rewarded_share: [0.0, 0.2, 0.5]
policy_kwargs:
  feature_size: [16, 32, 64]
