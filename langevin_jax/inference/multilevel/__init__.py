"""Errors measured, and removed, by running two step sizes on one Brownian path."""
