summary: each algorithm on one classic-control task that suits it; it takes minutes
seeds: 3
entries:
  - {algo: dqn2013, envs: [CartPole-v1]}
  - {algo: dqn2015, envs: [CartPole-v1]}
  - {algo: double_dqn, envs: [CartPole-v1]}
  - {algo: mfec, envs: [CartPole-v1]}
  - {algo: async_q, envs: [CartPole-v1]}
  - {algo: async_sarsa, envs: [CartPole-v1]}
  - {algo: async_nstep_q, envs: [CartPole-v1]}
  - {algo: a3c, envs: [CartPole-v1]}
  - {algo: ddpg2016, envs: [Pendulum-v1]}
