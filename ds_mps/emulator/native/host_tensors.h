// Shows mps tensors to a CPU kernel as CPU tensors over the same memory, and maps its results back.
namespace emu {

void take_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor over(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  take_geometry(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// CPU kernels call other operators, which must not be recorded or autocast a second time.
struct PlainKernels {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};
};

class HostTensors {
  template <typename T>
  struct Twins {
    T device, host;
  };
  c10::SmallVector<Twins<c10::Storage>, 4> storages_;
  c10::SmallVector<Twins<Tensor>, 4> tensors_;

  static c10::DataPtr borrowed(const c10::Storage& storage) { return {storage.mutable_data(), c10::kCPU}; }

  static void move_memory(const c10::Storage& host, const c10::Storage& device) {
    auto memory = Allocator::get().adopt(host.set_data_ptr({nullptr, c10::kCPU}), host.nbytes());
    device.set_data_ptr_noswap(std::move(memory));
    device.set_nbytes(host.nbytes());
    host.set_data_ptr_noswap(borrowed(device));
  }

  c10::Storage host_storage(const c10::Storage& device) {
    for (auto& twins : storages_)
      if (twins.device.is_alias_of(device)) return twins.host;
    c10::Storage host({}, device.nbytes(), borrowed(device), c10::GetDefaultCPUAllocator(), true);
    return storages_.emplace_back(Twins<c10::Storage>{device, host}).host;
  }

  c10::Storage device_storage(const c10::Storage& host) {
    for (auto& twins : storages_)
      if (twins.host.is_alias_of(host)) return twins.device;
    c10::Storage device({}, 0, {nullptr, kDevice}, &Allocator::get(), true);
    move_memory(host, device);
    return storages_.emplace_back(Twins<c10::Storage>{device, host}).device;
  }

 public:
  Tensor to_host(const Tensor& device) {
    for (auto& twins : tensors_)
      if (twins.device.is_same(device)) return twins.host;
    TORCH_CHECK(device.numel() == 0 || device.storage().data(),
                "mps emulator: device work on a tensor whose storage was freed");
    Tensor host = over(host_storage(device.storage()), c10::DispatchKey::CPU, device);
    return tensors_.emplace_back(Twins<Tensor>{device, host}).host;
  }

  // `out=` arguments may have been resized or given other storage.
  void follow_changes() {
    for (auto& twins : storages_)
      if (twins.host.data() != twins.device.data()) move_memory(twins.host, twins.device);
    for (auto& [device, host] : tensors_) {
      auto storage = device_storage(host.storage());
      if (!storage.is_alias_of(device.storage())) device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        take_geometry(device, host);
    }
  }

  Tensor to_device(const Tensor& host) {
    if (!host.defined()) return host;
    for (auto& twins : tensors_)
      if (twins.host.is_same(host)) return twins.device;
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided, "mps emulator: sparse results are not emulated");
    check_dtype(host.scalar_type());
    return over(device_storage(host.storage()), c10::DispatchKey::MPS, host);
  }
};

}  // namespace emu
