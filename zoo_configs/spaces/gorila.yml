learning_rate: {low: 0.001, high: 0.3, log: true}
gamma: [0.98, 0.99, 0.995]
batch_size: [32, 64, 128, 256]
n_steps: [1, 3, 5, 10]
target_interval_updates: {low: 20, high: 60_000, log: true}
exploration_updates: {low: 500, high: 1_000_000, log: true}
outlier_stds: {low: 2.0, high: 8.0}
