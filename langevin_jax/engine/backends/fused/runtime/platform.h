// What differs between a GPU and the host. GROUP_SIZE threads run each chain.
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;

#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_BLOCK_SIZE)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(factor) PRAGMA(unroll factor)
#define DEFINE_HOST_ENTRY

// Each entry of a `vmap` batch has whole blocks, so a warp never spans two entries.
#define LOCATE_CHAIN(count)                                                                    \
  extern __shared__ __align__(16) char block_memory[];                                         \
  const int chain_count = count, lane = threadIdx.x % GROUP_SIZE;                              \
  const uint32 block_chains = blockDim.x / GROUP_SIZE, slot = threadIdx.x / GROUP_SIZE;        \
  const uint32 block_count = (chain_count + block_chains - 1) / block_chains;                  \
  const int64 batch = blockIdx.x / block_count;                                                \
  const int64 chain = (int64)(blockIdx.x % block_count) * block_chains + slot;                 \
  char* const shared = block_memory + slot * SHARED_BYTES;                                     \
  const uint32 group_bits = (uint32)((1ULL << (GROUP_SIZE % 32)) - 1);                         \
  const uint32 mask = IS_CONVERGED ? ~0u : group_bits << (threadIdx.x % 32 - lane);            \
  if (chain >= chain_count) return

DEVICE void synchronize(uint32 mask) {
  if (GROUP_SIZE > 32) __syncthreads(); else __syncwarp(mask);
}

template <class T> DEVICE T shuffle_xor(uint32 mask, T value, int offset) {
  return (T)__shfl_xor_sync(mask, value, offset);
}

#else

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE static inline
#define KERNEL static void
#define UNROLL(factor)

// Each thread of a chain is a fiber that runs alone up to its next barrier. Chains alternate the
// order of their fibers, and shared memory starts as NaN, so a missing barrier changes the result.
struct Group {
  void** pointers;
  int64 batch, chain;
  int lane;
  bool is_finished;
  ucontext_t scheduler, fibers[GROUP_SIZE];
  uint64 exchanged[GROUP_SIZE];
  alignas(16) char shared[SHARED_BYTES + 1];
};
static thread_local Group* group;

#define LOCATE_CHAIN(count)                                                                    \
  const int chain_count = count, lane = GROUP_SIZE > 1 ? group->lane : 0;                      \
  const int64 batch = group->batch, chain = group->chain;                                      \
  char* const shared = group->shared;                                                          \
  const uint32 mask = 0

DEVICE void synchronize(uint32) { swapcontext(&group->fibers[group->lane], &group->scheduler); }

// A shuffle is no memory barrier on a GPU, but emulating it needs one.
template <class T> DEVICE T shuffle_xor(uint32 mask, T value, int offset) {
  memcpy(&group->exchanged[group->lane], &value, sizeof value);
  synchronize(mask);
  memcpy(&value, &group->exchanged[group->lane ^ offset], sizeof value);
  synchronize(mask);
  return value;
}

static void run_group(void (*run_thread)(), char* stacks, size_t stack_bytes) {
  memset(group->shared, 0xff, SHARED_BYTES);
  for (int lane = 0; lane < GROUP_SIZE; ++lane) {
    ucontext_t* fiber = &group->fibers[lane];
    getcontext(fiber);
    fiber->uc_stack.ss_sp = stacks + lane * stack_bytes;
    fiber->uc_stack.ss_size = stack_bytes;
    fiber->uc_link = &group->scheduler;
    makecontext(fiber, run_thread, 0);
  }
  for (group->is_finished = false; !group->is_finished;)
    for (int turn = 0; turn < GROUP_SIZE; ++turn) {
      group->lane = group->chain % 2 ? GROUP_SIZE - 1 - turn : turn;
      swapcontext(&group->scheduler, &group->fibers[group->lane]);
    }
}

// Returns 0, or 1 if memory is exhausted.
#define DEFINE_HOST_ENTRY                                                                      \
  static void run_thread() {                                                                   \
    void** pointers = group->pointers;                                                         \
    run_chains(HOST_ARGUMENTS);                                                                \
    group->is_finished = true;                                                                 \
  }                                                                                            \
  extern "C" int run_on_host(void** pointers, int64 batch_size, size_t stack_bytes) {          \
    group = (Group*)malloc(sizeof(Group));                                                     \
    char* stacks = (char*)malloc(GROUP_SIZE * stack_bytes);                                    \
    const bool is_allocated = group && stacks;                                                 \
    if (is_allocated)                                                                          \
      for (group->pointers = pointers, group->batch = 0; group->batch < batch_size; ++group->batch) \
        for (group->chain = 0; group->chain < *(int*)pointers[0]; ++group->chain)              \
          run_group(run_thread, stacks, stack_bytes);                                          \
    free(stacks);                                                                              \
    free(group);                                                                               \
    return !is_allocated;                                                                      \
  }

#endif
