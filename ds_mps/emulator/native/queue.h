// The command queues. Work runs at once here, but counts as pending until something waits for its stream.
namespace emu {

// Stream 0 is the default. From torch 2.15 a pool of others is dealt out in turn, and each thread selects its own.
constexpr c10::StreamId kPooledStreams = TORCH_VERSION_MINOR >= 15 ? 32 : 0;
thread_local c10::StreamId current_stream = 0;

struct Queue {
  std::atomic<bool> pending;
  std::atomic<int64_t> times_drained;
  std::vector<std::function<void()>> when_drained;

  void drain() {
    DeviceUse use;
    pending = false;
    ++times_drained;
    for (auto& finish : std::exchange(when_drained, {})) finish();
  }
};
std::array<Queue, 1 + kPooledStreams> queues;

Queue& queue() { return queues.at(current_stream); }

bool work_pending() {
  return std::any_of(queues.begin(), queues.end(), [](const Queue& each) { return each.pending.load(); });
}

// The host waits for the selected stream, as it does inside a blocking copy or `item()`.
void wait_for_queue() {
  ++drains;
  queue().drain();
}

void launched() {
  REFUSE_IF(TORCH_VERSION_MINOR <= 14 && Allocator::get().current() > Allocator::get().recommended, skipped_work,
            "work with more than the recommended memory in use, which a Mac can skip in silence before torch 2.15");
  ++launches;
  queue().pending = true;
}

// A fresh buffer on a Mac may be one that queued kernels still use.
c10::DataPtr Allocator::allocate(size_t size) {
  DeviceUse use;
  if (size) queue().pending = true;
  return adopt(c10::GetDefaultCPUAllocator()->allocate(size), size);
}

// A Mac first waits for the kernels that may still use the freed blocks.
void Allocator::emptyCache(c10::MempoolId_t) {
  wait_for_queue();
  std::lock_guard lock(mutex_);
  drop_cache();
}

void synchronize(c10::StreamId stream) {
  ++synchronizations, ++drains;
  queues.at(stream).drain();
}

void synchronize() {
  ++synchronizations, ++drains;
  for (Queue& each : queues) each.drain();
}

}  // namespace emu
