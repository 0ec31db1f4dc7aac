summary: Mnih et al. 2016, the four methods on five of the games that its settings were tuned on
seeds: 3
envs: [ALE/BeamRider-v5, ALE/Breakout-v5, ALE/Pong-v5, ALE/Qbert-v5, ALE/SpaceInvaders-v5]
entries:
  - algo: async_q
  - algo: async_sarsa
  - algo: async_nstep_q
  - algo: a3c
  - algo: a3c
    preset: lstm
