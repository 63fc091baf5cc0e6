"""Warm-up: adaptation of the step size, the metric and the trajectory length.

`step_size`, `metric` and `trajectory_length` each define a state and an `init` / `update` pair on
plain arrays. `phase`, `boundary` and `failure` monitor the chains in the same form. `warmup`
composes them, and `config` holds every constant.
"""
