summary: the default presets on Gymnasium's classic tasks; LunarLander needs the extra box2d
seeds: 5
entries:
  - {algo: dqn2013, envs: [CartPole-v1]}
  - {algo: dqn2015, envs: &discrete [CartPole-v1, Acrobot-v1, MountainCar-v0, LunarLander-v3]}
  - {algo: double_dqn, envs: *discrete}
  - {algo: ddpg2016, envs: [Pendulum-v1, MountainCarContinuous-v0]}
