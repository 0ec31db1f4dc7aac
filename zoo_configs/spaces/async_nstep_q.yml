learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
gamma: [0.95, 0.98, 0.99, 0.995]
n_steps: [5, 20, 50]
target_update_interval: {low: 100, high: 40_000, log: true}
exploration_steps: {low: 10_000, high: 1_000_000, log: true}
