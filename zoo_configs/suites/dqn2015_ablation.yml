summary: Mnih et al. 2015, Extended Data Table 3, with and without the replay and the target network
seeds: 3
envs: [
  ALE/Breakout-v5, ALE/Enduro-v5, ALE/Riverraid-v5, ALE/Seaquest-v5, ALE/SpaceInvaders-v5
]
entries:
  - algo: dqn2015
    label: replay and target
    params: {n_timesteps: 10_000_000, experience_replay: true, target_network: true}
  - algo: dqn2015
    label: no target
    params: {n_timesteps: 10_000_000, experience_replay: true, target_network: false}
  - algo: dqn2015
    label: no replay
    params: {n_timesteps: 10_000_000, experience_replay: false, target_network: true}
  - algo: dqn2015
    label: neither
    params: {n_timesteps: 10_000_000, experience_replay: false, target_network: false}
