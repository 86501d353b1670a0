// Runs numbered tasks on the calling thread and a few workers.
//
// Each thread owns a contiguous range of the tasks, so it reads weights as one long stream, and takes from the others'
// ranges when its own is empty. The caller waits only for tasks that were claimed: a worker that the system has put
// aside for the HTTP thread delays nobody until it claims one.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenmill {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return ranges_.size(); }

  // Hold this around calls of for_each: the pool serves one caller at a time.
  [[nodiscard]] std::unique_lock<std::mutex> reserve() { return std::unique_lock(owner_); }

  // Calls task(index, thread) for every index under `count`. Tasks must not throw.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count > 1 && size() > 1)
      return run(count, &task,
                 [](const void* f, int index, int thread) { (*static_cast<const Task*>(f))(index, thread); });
    for (int index = 0; index < count; index++) task(index, 0);
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // end << 32 | next
  };

  void run(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;

  alignas(128) std::atomic<uint32_t> generation_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace tokenmill
