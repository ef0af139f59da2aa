// Device memory: host memory with a Mac's limit, cache, statistics and out-of-memory error.
namespace emu {

struct Block {
  c10::DataPtr host;
  size_t size, capacity;
  bool foreign = false;
};

class Allocator final : public c10::DeviceAllocator {
  std::mutex mutex_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
  std::optional<double> fraction_;
  // The sizes of freed blocks, which a Mac keeps and can neither split nor merge. Here they are only counted.
  std::multiset<size_t> cache_;
  // A Mac cuts smaller blocks from shared heaps, so that one of them does not show in the driver's memory.
  static constexpr size_t kSmallestCached = 1 << 20;

  static double ratio_from(const char* variable, double otherwise) {
    const char* text = std::getenv(variable);
    return text ? std::atof(text) : otherwise;
  }

  // A Mac reads these variables at the first allocation.
  double fraction() {
    if (!fraction_) {
      double high = ratio_from("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7);
      double low = ratio_from("PYTORCH_MPS_LOW_WATERMARK_RATIO", 1.4);
      TORCH_CHECK(high == 0 || low <= high, "invalid low watermark ratio ", low);
      fraction_ = high;
    }
    return *fraction_;
  }

  template <typename Change>
  void each_stat(Change change) {
    for (auto* stat : {&stats_.allocated_bytes, &stats_.reserved_bytes, &stats_.active_bytes}) change((*stat)[0]);
  }

  void drop_cache() {
    for (size_t capacity : std::exchange(cache_, {})) stats_.reserved_bytes[0].decrease(capacity);
  }

  // Returns the size of the block that serves the request.
  size_t reserve(size_t size) {
    std::lock_guard lock(mutex_);
    auto limit = static_cast<size_t>(fraction() * recommended);
    using c10::CachingAllocator::format_size;
    TORCH_CHECK(limit == 0 || current() + size <= limit, "MPS backend out of memory (MPS allocated: ",
                format_size(current()), ", other allocations: 0 bytes, max allowed: ", format_size(limit),
                "). Tried to allocate ", format_size(size), " on shared pool.");
    stats_.allocated_bytes[0].increase(size);
    stats_.active_bytes[0].increase(size);
    auto fit = cache_.lower_bound(size);
    if (size >= kSmallestCached && fit != cache_.end() && *fit <= size + size / 4) return cache_.extract(fit).value();
    if (limit && reserved() + size > limit) drop_cache();
    stats_.reserved_bytes[0].increase(size);
    return size;
  }

 public:
  size_t recommended = 0;

  static Allocator& get() {
    static auto* instance = new Allocator;  // Never destroyed: tensors outlive static destructors.
    return *instance;
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(get().mutex_);
    get().stats_.allocated_bytes[0].decrease(block->size);
    get().stats_.active_bytes[0].decrease(block->size);
    if (block->capacity >= kSmallestCached) get().cache_.insert(block->capacity);
    else get().stats_.reserved_bytes[0].decrease(block->capacity);
  }

  static Block* block_of(const c10::StorageImpl& storage) {
    return storage.data_ptr().cast_context<Block>(&release);
  }

  // Take over memory that a CPU kernel allocated for its result.
  c10::DataPtr adopt(c10::DataPtr host, size_t size) {
    if (size == 0) return {nullptr, kDevice};
    size_t capacity = reserve(size);
    void* data = host.get();
    return {data, new Block{std::move(host), size, capacity}, &release, kDevice};
  }

  c10::DataPtr allocate(size_t size) override;

  size_t current() const { return stats_.allocated_bytes[0].current; }
  size_t reserved() const { return stats_.reserved_bytes[0].current; }
  void set_fraction(double fraction) { fraction_ = fraction; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override;
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return stats_; }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    each_stat([](auto& stat) { stat.reset_accumulated(); });
  }
  void resetPeakStats(c10::DeviceIndex) override {
    each_stat([](auto& stat) { stat.reset_peak(); });
  }
};

}  // namespace emu
