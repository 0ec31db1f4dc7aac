"""One package for each family of algorithms, with its policies and networks."""
