// What CUDA gives a kernel, for g++: qualifiers, built-in functions, and a grid of threads.
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cassert>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include <cuda_fp16.h>

// Blocks run one after the other, so a static variable is shared by one block at a time.
#undef __shared__
#define __shared__ static
#undef __global__
#define __global__
#undef __launch_bounds__
#define __launch_bounds__(...)

struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

// CUDA's min and max pass over a NaN.
template <class A, class B>
using Number = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>;
template <class A, class B, class = Number<A, B>>
inline std::common_type_t<A, B> min(A a, B b) { return a != a ? b : b < a ? b : a; }
template <class A, class B, class = Number<A, B>>
inline std::common_type_t<A, B> max(A a, B b) { return a != a ? b : a < b ? b : a; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

template <class To, class From>
inline To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }

// Only one thread runs at a time, so everything is atomic.
#define ATOMIC_ADD(T) inline T atomicAdd(T* p, T value) { T old = *p; *p += value; return old; }
ATOMIC_ADD(int)
ATOMIC_ADD(unsigned)
ATOMIC_ADD(unsigned long long)
ATOMIC_ADD(float)
ATOMIC_ADD(double)
template <class T, class Expected, class Value>
inline T atomicCAS(T* p, Expected expected, Value value) {
  T old = *p;
  if (old == (T)expected) *p = value;
  return old;
}

#define __CUDACC_VER_MAJOR__ 13
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>

namespace emulator {

// If a kernel has barriers, the threads of a block are coroutines, which yield at each barrier.
// They switch by _longjmp, since swapcontext makes a system call each time.
static jmp_buf scheduler, threads[1024];
static bool is_started[1024], is_done[1024];
static unsigned current;
static void (*kernel)(void**);
static void** kernel_arguments;

static __attribute__((noinline)) void yield() {
  if (!_setjmp(threads[current])) _longjmp(scheduler, 1);
}

// A coroutine serves the thread of its number in every block.
static void run_threads() {
  while (true) {
    kernel(kernel_arguments);
    is_done[current] = true;
    yield();
  }
}

static __attribute__((noinline)) void resume() {
  if (_setjmp(scheduler)) return;
  if (is_started[current]) _longjmp(threads[current], 1);
  is_started[current] = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_size = 32768;
  start.uc_stack.ss_sp = malloc(start.uc_stack.ss_size);
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

static inline void become(unsigned thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
               thread / blockDim.x / blockDim.y};
}

static inline void run_block_with_barriers(unsigned count) {
  memset(is_done, 0, count);
  for (bool is_busy = true; is_busy;) {
    is_busy = false;
    for (unsigned thread = 0; thread < count; thread++) {
      if (is_done[thread]) continue;
      become(thread);
      resume();
      is_busy = true;
    }
  }
}

// `sizes` has the three of the grid, and the three of a block.
static inline void launch(void (*body)(void**), bool has_barriers, unsigned* sizes, void** arguments) {
  gridDim = {sizes[0], sizes[1], sizes[2]};
  blockDim = {sizes[3], sizes[4], sizes[5]};
  kernel = body;
  kernel_arguments = arguments;
  unsigned count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned block = 0; block < gridDim.x * gridDim.y * gridDim.z; block++) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    if (has_barriers) {
      run_block_with_barriers(count);
      continue;
    }
    for (unsigned thread = 0; thread < count; thread++) {
      become(thread);
      body(arguments);
    }
  }
}

// CUDA passes a kernel's arguments as an array of pointers to them.
template <class... Types, size_t... places>
void call(void (*function)(Types...), void** pointers, std::index_sequence<places...>) {
  function(*reinterpret_cast<Types*>(pointers[places])...);
}
template <class... Types>
void call(void (*function)(Types...), void** pointers) {
  call(function, pointers, std::index_sequence_for<Types...>());
}

}  // namespace emulator

static inline void __syncthreads() { emulator::yield(); }
