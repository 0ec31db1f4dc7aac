paper:
  summary: "baseline: SB3's A2C, in the envs and protocol of dqn2015"
  evaluation:
    atari: {epsilon: 0.05, episodes: 30, interval_steps: 250_000, interval_episodes: 10}
    default: {epsilon: 0.0, episodes: 20, interval_steps: 10_000}
  sources:  # The other values are our choice.
    ent_coef: &zoo {source: secondary, note: RL Zoo's tuning}
    vf_coef: *zoo
    policy_kwargs.optimizer_class: *zoo
    policy_kwargs.optimizer_kwargs.eps: *zoo

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 10_000_000
  n_envs: 16
  ent_coef: 0.01
  vf_coef: 0.25
  policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"

default:
  policy: MlpPolicy
  n_timesteps: 200_000
  n_envs: 8
