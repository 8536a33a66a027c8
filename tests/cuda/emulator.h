// Runs a CUDA kernel on one CPU thread. Blocks run in turn, and each CUDA thread is a fiber that runs
// until it meets a barrier or a warp-wide operation. Only what `kernels/` uses is modelled.
#define EMULATED
#include <math.h>
#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__  // an inline function's statics could not share the section below
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
extern char __start_shared_memory[] __attribute__((weak)), __stop_shared_memory[] __attribute__((weak));

// The scheduler's own bookkeeping is not what the sanitizers are here to check.
#define UNCHECKED __attribute__((no_sanitize("thread", "address"), noinline))
#ifdef __SANITIZE_THREAD__
#define WITH_TSAN(...) __VA_ARGS__
#else
#define WITH_TSAN(...)
#endif

namespace emulator {

constexpr int BLOCK = 128, LANES = 32;
enum Wait { NOTHING, BARRIER, WARP_STEP, END };
struct Message { unsigned words[6]; };
struct Position { unsigned x; };

struct Context {
  ucontext_t saved;
  void* jump[5];
  bool can_jump;
};

// swapcontext makes a system call, so it only starts a fiber, unless a sanitizer has to see it.
UNCHECKED void switch_context(Context& from, Context& to) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  swapcontext(&from.saved, &to.saved);
#else
  from.can_jump = true;
  if (__builtin_setjmp(from.jump)) return;
  [](Context& to) UNCHECKED { to.can_jump ? __builtin_longjmp(to.jump, 1) : void(setcontext(&to.saved)); }(to);
#endif
}

struct Fiber {
  Context context;
  Wait waits_for;
  int line;
  Message sent;
  void* tsan;
  alignas(64) char stack[1 << 17];
};

Fiber fibers[BLOCK], *running;
Message delivered[BLOCK];  // what each thread sent to the operation that was last released
Context scheduler;
bool fibers_at_rest;  // between two blocks, where they can take up another launch
void *scheduler_tsan, **arguments;
void (*kernel)(void**);
unsigned block, barriers_passed;
char barrier_keys[2], block_start, block_end;

UNCHECKED int thread() { return running - fibers; }
UNCHECKED Position block_index() { return {block}; }
UNCHECKED unsigned word(int from, int index) { return delivered[from].words[index]; }

// Only a barrier orders memory: a race between two lanes is a race even around a shuffle.
UNCHECKED void wait(Wait event, int line, Message message = {}) {
  running->waits_for = event, running->line = line, running->sent = message;
  [[maybe_unused]] char* key = event == END ? &block_end : &barrier_keys[barriers_passed % 2];
  WITH_TSAN(if (event != WARP_STEP) __tsan_release(key);)
  WITH_TSAN(__tsan_switch_to_fiber(scheduler_tsan, __tsan_switch_to_fiber_no_sync);)
  switch_context(running->context, scheduler);
  WITH_TSAN(if (event == BARRIER) __tsan_acquire(key);)
}

UNCHECKED void run_blocks() {
  while (true) {
    WITH_TSAN(__tsan_acquire(&block_start);)
    kernel(arguments);
    wait(END, 0);
  }
}

// Lets threads go on if all of them wait at the same place.
UNCHECKED bool release(int first, int count, Wait event) {
  for (int t = first; t < first + count; ++t)
    if (fibers[t].waits_for != event || fibers[t].line != fibers[first].line) return false;
  for (int t = first; t < first + count; ++t)
    fibers[t].waits_for = NOTHING, delivered[t] = fibers[t].sent;
  return true;
}

// One warp gets as far ahead of the next as CUDA allows, to expose a missing barrier.
UNCHECKED void run_warp(int first, bool backward) {
  do {
    for (int lane = 0; lane < LANES; ++lane) {
      running = &fibers[first + (backward ? LANES - 1 - lane : lane)];
      WITH_TSAN(__tsan_switch_to_fiber(running->tsan, __tsan_switch_to_fiber_no_sync);)
      switch_context(scheduler, running->context);
    }
  } while (release(first, LANES, WARP_STEP));
}

// False if the threads of a block or a warp came to wait at different places.
UNCHECKED bool launch(void (*function)(void**), void** values, unsigned blocks, bool backward) {
  kernel = function, arguments = values;
  WITH_TSAN(scheduler_tsan = __tsan_get_current_fiber();)
  for (Fiber& fiber : fibers) {
    if (fibers_at_rest) break;
    fiber.context.can_jump = false;
    getcontext(&fiber.context.saved);
    fiber.context.saved.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&fiber.context.saved, run_blocks, 0);
    fiber.context.saved.uc_stack = {};  // or AddressSanitizer would clear a stack on every switch
    WITH_TSAN(fiber.tsan = __tsan_create_fiber(0);)
  }
  for (unsigned count = 0; count < blocks; ++count) {
    block = backward ? blocks - 1 - count : count;
    for (volatile char* byte = __start_shared_memory; byte < __stop_shared_memory; ++byte)
      *byte = 0xff;  // NaN, so that reading before writing shows
    WITH_TSAN(__tsan_release(&block_start);)
    do {
      for (int warp = 0; warp < BLOCK; warp += LANES)
        run_warp(backward ? BLOCK - LANES - warp : warp, backward);
      ++barriers_passed;
    } while (release(0, BLOCK, BARRIER));
    if (!(fibers_at_rest = release(0, BLOCK, END))) return false;
    WITH_TSAN(__tsan_acquire(&block_end);)
  }
  return true;
}

inline bool barrier_or(bool vote, int line) {
  wait(BARRIER, line, {vote});
  bool any = false;
  for (int t = 0; t < BLOCK; ++t) any |= word(t, 0);
  wait(BARRIER, -line);  // so that no warp's next operation overwrites the votes
  return any;
}

template <class T>
T shuffle_xor(T value, int apart, int line) {
  Message message = {};
  memcpy(&message, &value, sizeof value);
  wait(WARP_STEP, line, message);
  message = {word(thread() ^ apart, 0), word(thread() ^ apart, 1)};
  memcpy(&value, &message, sizeof value);
  return value;
}

template <class... Parameters>
void call(void (*function)(Parameters...), void** values) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    function(*static_cast<Parameters*>(values[I])...);
  }(std::index_sequence_for<Parameters...>{});
}

// The sanitizers' builds are programs. One reads a launch from standard input and writes the arrays
// back. Each argument is its length, or -1 for a scalar, and then its bytes.
inline int serve(void (*function)(void**)) {
  long long header[3], lengths[32];  // blocks, backward, arguments
  static void *cells[32], *values[32];
  const auto read = [](void* to, size_t size) {
    if (fread(to, 1, size, stdin) != size) abort();
  };
  read(header, sizeof header);
  for (int at = 0; at < header[2]; ++at) {
    read(&lengths[at], 8);
    values[at] = &cells[at];
    if (lengths[at] < 0) read(&cells[at], 8);
    else read(cells[at] = malloc(lengths[at]), lengths[at]);
  }
  if (!launch(function, values, header[0], header[1])) return fputs("threads diverged", stderr), 1;
  for (int at = 0; at < header[2]; ++at)
    if (lengths[at] > 0) fwrite(cells[at], 1, lengths[at], stdout);
  return 0;
}

}  // namespace emulator

#define threadIdx (emulator::Position{unsigned(emulator::thread())})
#define blockIdx (emulator::block_index())
#define __syncthreads() emulator::wait(emulator::BARRIER, __LINE__)
#define __syncthreads_or(vote) emulator::barrier_or(vote, __LINE__)
#define __shfl_xor_sync(mask, value, apart) emulator::shuffle_xor(value, apart, __LINE__)

inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// The twins of hardware.cuh.
inline float fast_exp2(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

inline void warp_matmul(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::wait(emulator::WARP_STEP, 0, {a[0], a[1], a[2], a[3], b[0], b[1]});
  const int lane = emulator::thread() % 32, warp = emulator::thread() - lane;
  // Element k of a row or a column is held by lane 4 * line + k % 8 / 2 of the warp.
  const auto element = [&](int line, int k, int word) {
    const unsigned short bits = emulator::word(warp + 4 * line + k % 8 / 2, word) >> 16 * (k % 2);
    return double(__builtin_bit_cast(_Float16, bits));
  };
  for (int at = 0; at < 4; ++at) {
    double sum = sums[at];
    for (int k = 0; k < 16; ++k)
      sum += element(lane / 4, k, at / 2 + 2 * (k / 8)) * element(2 * (lane % 4) + at % 2, k, 4 + k / 8);
    sums[at] = sum;
  }
}

#define EXPORT(name)                                                                 \
  static void entry(void** values) { emulator::call(name, values); }                \
  extern "C" bool launch(void** values, unsigned blocks, bool backward) {           \
    return emulator::launch(entry, values, blocks, backward);                       \
  }                                                                                  \
  int main() { return emulator::serve(entry); }
