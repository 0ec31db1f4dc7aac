actor_learning_rate: {low: 3.0e-5, high: 3.0e-3, log: true}
critic_learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
critic_weight_decay: [0.0, 0.0001, 0.01]
tau: {low: 0.001, high: 0.05, log: true}
gamma: [0.95, 0.98, 0.99]
batch_size: [16, 64, 128]
ou_sigma: {low: 0.05, high: 0.6}
batch_norm: [true, false]
