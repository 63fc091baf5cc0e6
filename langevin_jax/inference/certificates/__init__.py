"""A bound on the error of a ULA run, from the run itself."""
