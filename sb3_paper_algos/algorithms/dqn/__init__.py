"""DQN: the 2013 agent, the Nature agent, and Double DQN."""
