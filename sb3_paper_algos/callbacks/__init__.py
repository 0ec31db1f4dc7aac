"""SB3 callbacks: checkpointing, periodic evaluation, the progress bar and DSR's experiments."""
