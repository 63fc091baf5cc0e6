"""Convergence checks on the draws of one round."""
