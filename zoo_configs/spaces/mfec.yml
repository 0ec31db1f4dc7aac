k: {low: 1, high: 50, log: true}
gamma: [0.95, 0.99, 0.999, 1.0]
exploration_final_eps: [0.0, 0.0005, 0.001, 0.005, 0.02]
exploration_steps: [0, 10_000, 50_000]
underfull: [optimistic, mean]
