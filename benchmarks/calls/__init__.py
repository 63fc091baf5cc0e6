"""Every public call, timed: python -m benchmarks.calls"""
