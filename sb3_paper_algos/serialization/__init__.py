"""File formats: model archives, checkpoints, captured training and env state, and format migrations."""
