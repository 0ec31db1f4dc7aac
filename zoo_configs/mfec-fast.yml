paper:
  summary: the best scores that we found in 10M frames, by exploring less where that helps (departs from the paper)

# With the paper's epsilon of 0.005, a long stored trajectory is rarely followed to its end.
# For games that we have not measured, this is a value between those of the two below.
atari: &atari
  env_wrapper:
    - sb3_paper_algos.EpisodicControlAtari
  policy: CnnPolicy
  n_timesteps: 2_500_000
  exploration_final_eps: 0.0005

# The nearest-neighbor estimates provide enough exploration.
ALE/Qbert-v5: &qbert
  <<: *atari
  exploration_final_eps: 0.0
QbertNoFrameskip-v4: *qbert

# Without random actions the agent repeats one trajectory in this game, so it uses the paper's epsilon.
ALE/MsPacman-v5: &ms_pacman
  <<: *atari
  exploration_final_eps: 0.005
MsPacmanNoFrameskip-v4: *ms_pacman
