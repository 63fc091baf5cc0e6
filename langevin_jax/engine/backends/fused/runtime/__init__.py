"""Compilation and launch of a generated kernel, on a GPU or on the host."""
