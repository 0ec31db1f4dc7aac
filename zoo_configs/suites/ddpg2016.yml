summary: Lillicrap et al. 2016 with its two ablations, on Gymnasium's MuJoCo tasks, to the 1M steps of Fujimoto et al. 2018
seeds: 5
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Reacher-v5, InvertedPendulum-v5, InvertedDoublePendulum-v5]
entries:
  - algo: ddpg2016
    params: {n_timesteps: 1_000_000}
  - algo: ddpg2016
    label: no batch norm
    params: {n_timesteps: 1_000_000, batch_norm: false}
  - algo: ddpg2016
    label: no targets
    params: {n_timesteps: 1_000_000, target_networks: false}
