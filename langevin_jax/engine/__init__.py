"""The one place that owns noise, loops, blocks, threads and failures."""
