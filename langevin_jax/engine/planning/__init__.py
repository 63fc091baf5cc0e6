"""Static decisions about a run: chain layout, step segmentation, cost and memory."""
