learning_rate: {low: 3.0e-5, high: 5.0e-3, log: true}
gamma: [0.95, 0.98, 0.99, 0.995]
batch_size: [32, 64, 128]
target_update_interval: {low: 10, high: 20_000, log: true}
exploration_fraction: {low: 0.01, high: 0.5}
