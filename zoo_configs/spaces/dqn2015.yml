learning_rate: {low: 3.0e-5, high: 5.0e-3, log: true}
gamma: [0.95, 0.98, 0.99, 0.995, 0.999]
batch_size: [32, 64, 128]
n_steps: [1, 3, 5, 10]
target_update_interval: {low: 50, high: 20_000, log: true}
exploration_steps: {low: 1000, high: 1_000_000, log: true}
exploration_final_eps: {low: 0.01, high: 0.2, log: true}
loss: [huber, squared]
