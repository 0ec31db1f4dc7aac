"""Single runs and suites of runs: run directories, training, resuming and rendering."""
