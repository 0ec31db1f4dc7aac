"""Gorila: DQN with many actors and learners around a sharded parameter server."""
