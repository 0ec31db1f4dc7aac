learning_rate: {low: 1.0e-4, high: 5.0e-3, log: true}
gamma: [0.95, 0.98, 0.99]
batch_size: [64, 128, 256]
tau: {low: 0.001, high: 0.05, log: true}
