"""A replay buffer that stores each image frame once."""
