"""Worker processes and Ray: job executors, worker models, and their communication with the parent."""
