learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
gamma: [0.95, 0.98, 0.99, 0.995]
n_steps: [5, 20, 50]
ent_coef: [0.0, 0.001, 0.01]
