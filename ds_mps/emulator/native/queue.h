// The command queues. Work runs at once here, but counts as pending until something waits for its stream.
namespace emu {

// Stream 0 is the default. From torch 2.15 a pool of others is dealt out in turn, and each thread selects its own.
constexpr c10::StreamId kPooledStreams = TORCH_VERSION_MINOR >= 15 ? 32 : 0;
thread_local c10::StreamId current_stream = 0;

struct Queue {
  std::atomic<bool> pending;
  std::vector<std::function<void()>> when_drained;

  void drain() {
    DeviceUse use;
    pending = false;
    for (auto& finish : std::exchange(when_drained, {})) finish();
  }
};
std::array<Queue, 1 + kPooledStreams> queues;

Queue& queue() { return queues.at(current_stream); }

bool work_pending() {
  return std::any_of(queues.begin(), queues.end(), [](const Queue& each) { return each.pending.load(); });
}

void launched() {
  ++launches;
  queue().pending = true;
}

// A fresh buffer on a Mac may be one that queued kernels still use.
c10::DataPtr Allocator::allocate(size_t size) {
  DeviceUse use;
  if (size) queue().pending = true;
  return adopt(c10::GetDefaultCPUAllocator()->allocate(size), size);
}

void synchronize(c10::StreamId stream) {
  ++synchronizations;
  queues.at(stream).drain();
}

void synchronize() {
  ++synchronizations;
  for (Queue& each : queues) each.drain();
}

}  // namespace emu
