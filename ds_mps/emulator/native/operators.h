// aten on the MPS key: allocation and views natively, and everything else through the CPU kernel.
namespace emu {

const c10::DispatchKeySet kKeys(c10::DispatchKey::MPS);
using Dtype = std::optional<at::ScalarType>;

Tensor empty(c10::IntArrayRef size, Dtype dtype, std::optional<at::Layout>, std::optional<at::Device>,
             std::optional<bool>, std::optional<at::MemoryFormat> format) {
  check_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(size, &Allocator::get(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Dtype dtype, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
  check_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(size, stride, &Allocator::get(), kKeys, c10::dtype_or_default(dtype));
}

Tensor zeros(c10::IntArrayRef size, Dtype dtype, std::optional<at::Layout>, std::optional<at::Device>,
             std::optional<bool>) {
  return empty(size, dtype, {}, {}, {}, {}).zero_();
}

void grow_storage(const Tensor& self) {
  size_t needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), self.storage_offset());
  const auto& storage = self.storage();
  if (self.numel() == 0 || needed <= storage.nbytes()) return;
  auto memory = Allocator::get().allocate(needed);
  if (storage.nbytes()) std::memcpy(memory.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(needed);
}

const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(self);
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(storage), offset, size, stride, false);
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_offset(offset);
  if (stride.size() == size.size()) impl->set_sizes_and_strides(size, stride);
  else impl->set_sizes_contiguous(size);
  grow_storage(self);
  return self;
}

Tensor& set_nothing(Tensor& self) {
  return set_storage(self, c10::Storage({}, 0, &Allocator::get(), true), 0, {0}, {1});
}

// Lends the CPU's default generator an engine drawn from an mps generator, for one operator.
class DeviceRandomness {
  at::CPUGeneratorImpl* cpu_ = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  at::mt19937 engine_ = cpu_->engine();
  std::optional<float> next_float_ = cpu_->next_float_normal_sample();
  std::optional<double> next_double_ = cpu_->next_double_normal_sample();

  void set(at::mt19937 engine, std::optional<float> next_float, std::optional<double> next_double) {
    cpu_->set_engine(engine);
    cpu_->set_next_float_normal_sample(next_float);
    cpu_->set_next_double_normal_sample(next_double);
  }

 public:
  explicit DeviceRandomness(const at::Generator& generator) {
    TORCH_CHECK(generator.device().is_mps(), "Expected a 'mps' device type for generator but found '",
                generator.device().type(), "'");
    set(generator.get<Generator>()->next_engine(), {}, {});
  }
  ~DeviceRandomness() { set(engine_, next_float_, next_double_); }
};

template <typename Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor(), false);
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i)
      if (list.get(i).isTensor()) list.set(i, convert(list.get(i).toTensor(), true));
    value = list;
  }
}

// Whether the host must see a value before it can go on: a result, or the size of one.
bool needs_a_value(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

// A CPU without 16-bit instructions multiplies such matrices 5 to 30 times slower than fp32 ones, and both
// add up in fp32. So large products are widened, and the result is rounded once. Returns their own dtype.
Dtype widen_large_product(const c10::FunctionSchema& schema, torch::jit::Stack* stack) {
  constexpr int64_t kLargeOperand = 1 << 18;
  const auto& name = schema.name();
  if ((name != "aten::linear" && name != "aten::mm" && name != "aten::addmm") || !schema.overload_name().empty())
    return {};
  auto first = stack->end() - schema.arguments().size();
  auto dtype = first->toTensor().scalar_type();
  if (dtype != at::kBFloat16 && dtype != at::kHalf) return {};
  c10::SmallVector<c10::IValue*, 3> operands;
  bool is_large = false;
  for (auto argument = first; argument != stack->end(); ++argument) {
    if (!argument->isTensor() || !argument->toTensor().defined()) continue;
    if (argument->toTensor().scalar_type() != dtype) return {};  // The kernel must still refuse these.
    is_large |= argument->toTensor().numel() > kLargeOperand;
    operands.push_back(&*argument);
  }
  if (!is_large) return {};
  for (auto* operand : operands) *operand = operand->toTensor().to(at::kFloat);
  return dtype;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  DeviceUse use;
  PlainKernels plain;
  HostTensors twins;
  const auto& schema = op.schema();
  bool reads_one_element = schema.name() == "aten::_local_scalar_dense", waits = needs_a_value(op);
  bool is_slow_norm =
      TORCH_VERSION_MINOR <= 14 && (schema.name() == "aten::linalg_vector_norm" || schema.name() == "aten::norm");
  int64_t norm_elements = is_slow_norm ? (stack->end() - schema.arguments().size())->toTensor().numel() : 0;
  at::Generator generator = default_generator();
  auto value = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool indices = value->isOptionalTensorList();
    if (value->isDevice()) *value = c10::Device(c10::kCPU);
    if (value->isGenerator()) generator = std::exchange(*value, {}).toGenerator();
    convert_tensors(*value++, [&](const Tensor& tensor, bool listed) {
      if (!tensor.defined()) return tensor;
      // Indices on the CPU are uploaded, and a mask's true elements are counted.
      if (indices && tensor.dim() && (!tensor.is_mps() || tensor.scalar_type() == at::kBool)) waits = true;
      if (tensor.is_mps() && !reads_one_element) check_addressable(tensor);
      if (tensor.is_mps()) return check_not_lent(tensor, writes), twins.to_host(tensor);
      TORCH_CHECK(indices || (tensor.dim() == 0 && !writes && !listed),
                  "Expected all tensors to be on the same device, but found at least two devices, mps:0 and ",
                  tensor.device(), "! (argument ", argument.name(), " of ", schema.name(), ")");
      return tensor;
    });
  }
  std::optional<DeviceRandomness> randomness;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace(generator);

  launched();
  Dtype narrow = widen_large_product(schema, stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (narrow) stack->back() = stack->back().toTensor().to(*narrow);
  twins.follow_changes();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    convert_tensors(*result, [&](const Tensor& tensor, bool) { return twins.to_device(tensor); });
  // Before torch 2.15 each result of a norm is the work of one threadgroup, and so of one GPU core.
  if (is_slow_norm && stack->back().toTensor().numel() == 1) one_core_elements += norm_elements;
  if (waits) wait_for_queue();
  if (waits && !reads_one_element) ++queue().queued;
}

void no_kernel(const c10::OperatorHandle& op, torch::jit::Stack*) {
  bool distributed = op.schema().name().starts_with("c10d::");
  TORCH_CHECK_NOT_IMPLEMENTED(false, distributed ? "The distributed operator '" : "The operator '",
                              op.operator_name(), "' is not currently implemented for the MPS device.");
}

TORCH_LIBRARY_IMPL(_, MPS, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&no_kernel>()); }

TORCH_LIBRARY_IMPL(aten, MPS, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", zeros);
  m.impl("copy_", copy_);
  m.impl("_copy_from", [](const Tensor& from, const Tensor& to, bool non_blocking) -> Tensor {
    return copy_(const_cast<Tensor&>(to), from, non_blocking);
  });
  m.impl("resize_", resize_);
  m.impl("set_", set_nothing);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace emu
