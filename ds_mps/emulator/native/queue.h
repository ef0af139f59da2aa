// The command queue. Work runs at once here, but counts as pending until something waits for it.
namespace emu {

std::atomic<bool> work_pending;
std::vector<std::function<void()>> when_drained;

void launched() {
  ++launches;
  work_pending = true;
}

// A fresh buffer on a Mac may be one that queued kernels still use.
c10::DataPtr Allocator::allocate(size_t size) {
  DeviceUse use;
  if (size) work_pending = true;
  return adopt(c10::GetDefaultCPUAllocator()->allocate(size), size);
}

void drain() {
  DeviceUse use;
  work_pending = false;
  for (auto& finish : std::exchange(when_drained, {})) finish();
}

void synchronize() {
  ++synchronizations;
  drain();
}

}  // namespace emu
