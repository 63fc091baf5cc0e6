"""The back end that compiles one chain's steps into one CUDA kernel.

`lowering` turns a jaxpr into a graph of tensors (`graph`). For a number of threads per chain,
`scheduling` assigns the tensors to loops, `statements` orders them, and `memory` adds storage and
barriers. `cost_model` chooses among the thread counts, `emission` prints CUDA C++, and `runtime`
compiles and launches it.
"""
