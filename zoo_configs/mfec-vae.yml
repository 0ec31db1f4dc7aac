paper:
  summary: the paper's other embedding, a VAE fitted to random play
  in_the_paper: true
  sources:
    embedding: {source: paper, note: section 3 and appendix A}
  departures:
    - the decoder's dense layer up to its 3x3 map, its 1x1 last layer and RMSProp's constants are not in the paper

atari:
  env_wrapper:
    - sb3_paper_algos.EpisodicControlAtari
  policy: CnnPolicy
  n_timesteps: 2_500_000
  embedding: vae
  vae_steps: 250_000
  vae_updates: 400_000
  vae_batch_size: 100
  vae_learning_rate: 0.00001
