#include "runtime/thread_pool.h"

#include <chrono>
#include <stdexcept>

namespace tokenmill {
namespace {

// Longer than the serial work between two ops of a step, and short enough to give the core away between steps.
constexpr auto kSpinTime = std::chrono::microseconds(100);

template <class Condition>
bool spin_until(Condition done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; i++) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(threads > 0 ? threads : throw std::invalid_argument("no threads")) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(sleep_);
    stopping_ = true;
    generation_++;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); thread++) {
    const uint64_t first = int64_t{count} * thread / size(), end = int64_t{count} * (thread + 1) / size();
    ranges_[thread].bounds.store(end << 32 | first, std::memory_order_release);
  }
  generation_++;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  work(0);
  // A worker that takes long has probably lost its core, perhaps to this very thread.
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) std::this_thread::yield();
}

void ThreadPool::work(int thread) {
  int finished = 0;
  for (int step = 0; step < size(); step++) {
    std::atomic<uint64_t>& bounds = ranges_[(thread + step) % size()].bounds;
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      // The owner takes from the front and others from the back, which leaves the owner's stream in one piece.
      const uint64_t left = step == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!bounds.compare_exchange_weak(seen, left, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      // Read only after the claim: the job cannot be replaced while one of its tasks is unfinished.
      call_(task_, step == 0 ? uint32_t(seen) : left >> 32, thread);
      finished++;
      seen = bounds.load(std::memory_order_relaxed);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  for (uint32_t served = 0; !stopping_;) {
    const auto has_news = [&] { return generation_ != served; };
    if (!spin_until(has_news)) {
      std::unique_lock lock(sleep_);
      sleepers_++;
      wake_.wait(lock, has_news);
      sleepers_--;
    }
    served = generation_;
    work(thread);
  }
}

}  // namespace tokenmill
