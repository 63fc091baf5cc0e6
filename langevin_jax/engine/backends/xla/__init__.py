"""The back end that batches one chain's step and compiles it with XLA."""
