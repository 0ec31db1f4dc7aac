summary: Blundell et al. 2016, Figure 1, to 10M frames
seeds: 5
envs: [ALE/MsPacman-v5, ALE/Qbert-v5, ALE/Riverraid-v5, ALE/Frostbite-v5, ALE/SpaceInvaders-v5]
entries:
  - algo: mfec
  - algo: mfec
    preset: vae
