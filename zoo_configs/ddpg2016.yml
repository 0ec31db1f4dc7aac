paper:
  summary: DDPG from states (Lillicrap et al. 2016) on MuJoCo; our own values on other tasks
  domain: MuJoCo
  evaluation:
    default: {epsilon: 0.0, episodes: 20, interval_steps: 25_000}  # interval_steps is our choice
  sources:  # Section 7 is the supplement's "Experiment details".
    n_timesteps: {source: paper, unit: steps, note: "Table 1: at most 2.5M"}
    n_envs: &algorithm {source: paper, note: Algorithm 1}
    env_wrapper: {source: paper, note: state features}
    policy: {source: paper, note: "section 7: 400 and 300 units, the action entering the second layer"}
    actor_learning_rate: {source: paper, unit: per update, note: section 7}
    critic_learning_rate: {source: paper, unit: per update, note: section 7}
    critic_weight_decay: {source: paper, unit: per update, note: section 7}
    decay_form: {source: ours, note: "the text says only L2; OpenAI Baselines, rllab and sfujim/TD3 couple it"}
    decayed_parameters: {source: secondary, note: OpenAI Baselines}
    buffer_size: {source: paper, unit: steps, note: section 7}
    learning_starts: {source: paper, unit: steps, note: "Algorithm 1: no warm-up"}
    batch_size: {source: paper, unit: transitions, note: section 7}
    tau: {source: paper, unit: per update, note: section 7}
    gamma: {source: paper, unit: per step, note: section 7}
    train_freq: {source: paper, unit: steps per update, note: Algorithm 1}
    gradient_steps: *algorithm
    n_steps: *algorithm
    action_noise: {source: paper, note: section 7}
    ou_theta: {source: paper, unit: per unit of time, note: section 7}
    ou_sigma: {source: paper, unit: half-ranges of the action, note: section 7; the unit is our choice}
    ou_dt: {source: ours, unit: time per step, note: 1 makes theta and sigma per-step values}
    batch_norm: {source: paper, note: section 3}
    batch_norm_momentum: {source: ours, unit: per update, note: torch's default}
    target_statistics: {source: ours}
    target_networks: *algorithm
    evaluation epsilon: {source: paper, unit: probability, note: tested without noise}
    evaluation episodes: {source: ours}
  domain_departures:
    - the task is Gymnasium's; the paper's own MuJoCo tasks are not public

# The reference values, with the sources above. They are also the class's defaults.
HalfCheetah-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 2_500_000
  actor_learning_rate: 0.0001
  critic_learning_rate: 0.001
  critic_weight_decay: 0.01
  decay_form: decoupled
  buffer_size: 1_000_000
  batch_size: 64
  tau: 0.001
  gamma: 0.99
  ou_theta: 0.15
  ou_sigma: 0.2
  batch_norm: true
  target_statistics: batch
Ant-v5: *mujoco
Hopper-v5: *mujoco
Humanoid-v5: *mujoco
HumanoidStandup-v5: *mujoco
InvertedDoublePendulum-v5: *mujoco
InvertedPendulum-v5: *mujoco
Pusher-v5: *mujoco
Reacher-v5: *mujoco
Swimmer-v5: *mujoco
Walker2d-v5: *mujoco

# The values below are our choice: the paper's tasks of these names are not Gymnasium's.
Pendulum-v1: &small
  policy: MlpPolicy
  n_timesteps: 25_000
  learning_starts: 5000
  actor_learning_rate: 0.001
  critic_learning_rate: 0.001
  critic_weight_decay: 0.0
  tau: 0.005
  gamma: 0.98
  batch_norm: false
  policy_kwargs:
    net_arch: [64, 64]

MountainCarContinuous-v0:
  <<: *small
  # The velocity observation is below 0.07 in magnitude; unscaled, the actor saturates before it uses it.
  env_wrapper:
    - gymnasium.wrappers.RescaleObservation: {min_obs: -3, max_obs: 3}
  actor_learning_rate: lin_0.0003
  critic_learning_rate: lin_0.001
  gamma: 0.99
  n_steps: 5
  # Noise that is correlated over about half an oscillation reaches the goal during the warm-up.
  ou_theta: 0.05
  ou_sigma: 0.25

default:
  <<: *small
  n_timesteps: 200_000
  gamma: 0.99
  policy_kwargs:
    net_arch: [400, 300]
