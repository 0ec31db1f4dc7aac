"""Deep Successor Reinforcement Learning (Kulkarni et al. 2016)."""
