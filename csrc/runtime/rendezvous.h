// A barrier between processes, on a counter in memory that they share.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

namespace tokenmill {

// Returns once all ranks have arrived, and what each wrote before is then visible. The counter starts at 0.
inline void meet(uint64_t* arrivals, int group_size) {
  // Waking a core that has gone idle takes longer than most waits, so a rank only yields for the first while.
  constexpr auto kAwake = std::chrono::milliseconds(5);
  constexpr auto kNap = std::chrono::microseconds(100);
  const uint64_t complete = (__atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL) / group_size + 1) * group_size;
  const auto drowsy = std::chrono::steady_clock::now() + kAwake;
  while (__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < complete) {
    if (std::chrono::steady_clock::now() < drowsy) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace tokenmill
