"""Env wrappers, the maze envs, env lookup and pickling, and VecEnv inspection."""
