"""Config loading, the preset registry, and construction of models and envs from configs."""
