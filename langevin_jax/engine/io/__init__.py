"""Checkpoints, streaming and progress reports of an eager call."""
