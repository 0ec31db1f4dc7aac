summary: Mnih et al. 2013, Table 1
seeds: 5
envs: [
  ALE/BeamRider-v5, ALE/Breakout-v5, ALE/Enduro-v5, ALE/Pong-v5, ALE/Qbert-v5, ALE/Seaquest-v5, ALE/SpaceInvaders-v5
]
entries:
  - algo: dqn2013
