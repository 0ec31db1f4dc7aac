paper:
  summary: the paper's own tuned agent, from its section on human starts
  in_the_paper: true
  evaluation:
    atari: {epsilon: 0.001}
  sources:
    target_update_interval: {source: paper, unit: steps, note: 'the section says "frames"; the appendix counts steps'}
    exploration_final_eps: {source: paper, unit: probability, note: &tuned "van Hasselt et al. 2016, on human starts"}
    policy_kwargs.shared_bias: {source: paper, note: *tuned}
    evaluation epsilon: {source: paper, unit: probability, note: *tuned}
  domain_departures:
    - the score is from no-op starts; the paper scores this agent from human starts, which are not public

atari:
  env_wrapper:
    - sb3_paper_algos.NatureAtari
  policy: CnnPolicy
  n_timesteps: 50_000_000
  target_update_interval: 30_000
  exploration_final_eps: 0.01
  policy_kwargs:
    shared_bias: true
