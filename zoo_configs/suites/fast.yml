summary: the fast presets, on the tasks that they were made for
seeds: 2
entries:
  - {algo: dqn2015, preset: fast, envs: [ALE/Pong-v5]}
  - {algo: ddpg2016, preset: fast, envs: [HalfCheetah-v5]}
