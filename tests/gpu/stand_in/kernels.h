// Lets g++ compile simple CUDA kernels. A block's threads take turns from barrier to barrier.
#include <math.h>
#include <ucontext.h>

#include <cstring>
#include <tuple>
#include <vector>

#include "launch.h"

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define alignas(bytes) __attribute__((aligned(bytes)))
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }
inline int atomicMax(int* at, int value) { int old = *at; return *at = max(old, value), old; }

static Extents blockIdx, threadIdx;
static ucontext_t scheduler;
static std::vector<ucontext_t> contexts;
static Work body;
static unsigned running;

inline void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

static void RunGrid(unsigned blocks, unsigned threads) {
  constexpr size_t kStack = 1 << 15;
  static std::vector<char> stacks(1024 * kStack);
  contexts.resize(threads);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned i = 0; i < threads; ++i) {
      getcontext(&contexts[i]);
      contexts[i].uc_stack = {&stacks[i * kStack], 0, kStack};
      contexts[i].uc_link = &scheduler;
      makecontext(&contexts[i], [] { body(), --running; }, 0);
    }
    for (running = threads; running;) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
    }
  }
}

template <class T> T Argument(T value) { return value; }
template <class T> T* Argument(T* pointer) { return OtherSide(pointer); }

template <class... T>
Work Bind(void (*kernel)(T...), Extents blocks, Extents threads, void** arguments) {
  std::tuple<T...> values{Argument(*static_cast<T*>(*arguments++))...};
  return [=] {
    body = [&] { std::apply(kernel, values); };
    RunGrid(blocks.x, threads.x);
  };
}

#define EXPORT(kernel)                                                         \
  extern "C" Work bind_##kernel(Extents blocks, Extents threads, void** arguments) { \
    return Bind(kernel, blocks, threads, arguments);                           \
  }
