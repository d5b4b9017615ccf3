// A PrivateUse1 backend whose kernels are the CPU's. backend.py builds and loads it.

#include <ATen/EmptyTensor.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

using at::Tensor;

namespace {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
// This bit makes an address fault when the host reads it.
constexpr uintptr_t TAG = uintptr_t(1) << 60;
thread_local c10::DeviceIndex current = 0;

// Host waits. The copies that the CPU fallback makes stand for no wait of a real device.
thread_local int in_kernel = 0;
void (*on_sync)(const char*) = nullptr;

void synced(const char* why) {
  if (on_sync && !in_kernel) on_sync(why);
}

// With `handles`, a storage's pointer is the address of a small object, as an MTLBuffer's is on
// MPS.
bool handles = false;

struct Handle {
  void* memory;
  char rest[504];
};

std::mutex handle_lock;
auto& live_handles = *new std::set<const void*>;

void* host(const void* p) {
  if (!handles || !p) return (void*)((uintptr_t)p & ~TAG);
  std::lock_guard g(handle_lock);
  TORCH_CHECK(live_handles.count(p),
              "a storage's pointer is not a buffer object (MPS would crash here)");
  return ((Handle*)p)->memory;
}

// One count of bytes serves both devices.
std::mutex usage_lock;
auto& block_sizes = *new std::map<void*, size_t>;
c10::CachingAllocator::Stat usage;

// Memory reads as NaN until it is written.
void* new_block(size_t n) {
  if (!n) return nullptr;
  void* p = memset(c10::alloc_cpu(n), 0xff, n);
  std::lock_guard g(usage_lock);
  usage.increase(block_sizes[p] = n);
  return p;
}

void free_block(void* p) {
  if (!p) return;
  std::lock_guard g(usage_lock);
  usage.decrease(block_sizes.extract(p).mapped());
  c10::free_cpu(p);
}

void free_handle(void* p) {
  std::lock_guard g(handle_lock);
  live_handles.erase(p);
  free_block(((Handle*)p)->memory);
}

bool ours(const Tensor& t) { return t.defined() && t.device().type() == TYPE; }

// Device memory.
struct Memory final : c10::DeviceAllocator {
  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = usage;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}

  void resetPeakStats(c10::DeviceIndex) override { usage.reset_peak(); }

  c10::DataPtr allocate(size_t n) override {
    void* p = new_block(n);
    if (handles && p) {
      std::lock_guard g(handle_lock);
      // Objects of one size lie side by side, as in the size classes of macOS's malloc.
      static Handle *next = nullptr, *end = nullptr;
      if (next == end) end = (next = new Handle[4096]) + 4096;
      auto* handle = new (next++) Handle{p};
      live_handles.insert(handle);
      return {handle, handle, free_handle, {TYPE, current}};
    }
    return {p ? (void*)((uintptr_t)p | TAG) : p, p, free_block, {TYPE, current}};
  }

  void copy_data(void* to, const void* from, size_t n) const override {
    memcpy(host(to), host(from), n);
  }
} memory;
REGISTER_ALLOCATOR(TYPE, &memory)

// Pinned memory is ordinary host memory whose ranges are remembered.
std::mutex pinned_lock;
auto& pinned_blocks = *new std::map<const char*, size_t>;

struct Pinned final : c10::Allocator {
  static void release(void* p) {
    std::lock_guard g(pinned_lock);
    pinned_blocks.erase((char*)p);
    c10::free_cpu(p);
  }

  c10::DataPtr allocate(size_t n) override {
    void* p = c10::alloc_cpu(n + 1);
    std::lock_guard g(pinned_lock);
    pinned_blocks[(char*)p] = n + 1;
    return {p, p, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} pinned;

// Two devices with one stream each, on which all work is always finished.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }

  c10::Device getDevice() const override { return {TYPE, current}; }

  void setDevice(c10::Device d) const override {
    TORCH_CHECK(d.index() < 2, "invalid device ordinal");
    uncheckedSetDevice(d);
  }

  void uncheckedSetDevice(c10::Device d) const noexcept override {
    if (d.index() >= 0) current = d.index();
  }

  c10::Device exchangeDevice(c10::Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }

  c10::Stream getStream(c10::Device d) const override {
    return c10::Stream(c10::Stream::DEFAULT, d.has_index() ? d : getDevice());
  }

  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }

  c10::Stream getNewStream(c10::Device d, int) const override { return getStream(d); }

  c10::Stream getStreamFromGlobalPool(c10::Device d, bool) const override { return getStream(d); }

  c10::Stream exchangeStream(c10::Stream s) const override { return s; }

  c10::DeviceIndex deviceCount() const noexcept override { return 2; }

  void record(void**, const c10::Stream&, const c10::DeviceIndex,
              const c10::EventFlag) const override {}

  void block(void*, const c10::Stream&) const override {}

  bool queryEvent(void*) const override { return true; }

  bool queryStream(const c10::Stream&) const override { return true; }

  void synchronizeStream(const c10::Stream&) const override {}

  void synchronizeEvent(void*) const override {}

  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

void grow(const c10::Storage& s, size_t n) {
  c10::DeviceGuard on(s.device());
  auto fresh = memory.allocate(n);
  if (n && s.data()) memory.copy_data(fresh.get(), s.data(), std::min(n, s.nbytes()));
  s.set_data_ptr_noswap(std::move(fresh));
  s.set_nbytes(n);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }

  bool isPinnedPtr(const void* p) const override {
    std::lock_guard g(pinned_lock);
    auto it = pinned_blocks.upper_bound((const char*)p);
    return it != pinned_blocks.begin() && (--it, (const char*)p < it->first + it->second);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& s, size_t n) const override { grow(s, n); }
};

const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// The kernels that allocate, copy or alias, which the CPU fallback cannot supply.
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
using MaybeDtype = std::optional<at::ScalarType>;
using MaybeLayout = std::optional<at::Layout>;
using MaybeDevice = std::optional<at::Device>;
using MaybeBool = std::optional<bool>;
using MaybeFormat = std::optional<at::MemoryFormat>;

Tensor empty(at::IntArrayRef size, MaybeDtype dtype, MaybeLayout, MaybeDevice device, MaybeBool pin,
             MaybeFormat format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(*device);
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, MaybeDtype dtype, MaybeLayout,
                     MaybeDevice device, MaybeBool) {
  c10::DeviceGuard on(*device);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS,
                                           c10::dtype_or_default(dtype));
}

Tensor on_host(const Tensor& t) {
  if (!ours(t)) return t;
  TORCH_CHECK(!t.numel() || t.storage().data(), "illegal memory access: the tensor has no memory");
  auto alias = at::from_blob((char*)host(t.storage().data()) + t.storage_offset() * t.itemsize(),
                             t.sizes(), t.strides(), t.options().device(c10::kCPU));
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!non_blocking && ours(from) != ours(to) && to.numel())
    synced(ours(to) ? "copy to device" : "copy to host");
  c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset |
                                     c10::python_ks |
                                     c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView));
  on_host(to).copy_(on_host(from));
  return to;
}

void fit(const Tensor& t) {
  size_t n =
      at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  if (t.numel() && n > t.storage().nbytes()) grow(t.storage(), n);
}

const Tensor& resize_to(const Tensor& t, at::IntArrayRef size, MaybeFormat format) {
  if (t.sizes() != size) {
    t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    fit(t);
  }
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return t;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize_to(to, from.sizes(), {}), false);
}

Tensor& set_storage(Tensor& t, at::Storage s, int64_t offset, at::IntArrayRef size,
                    at::IntArrayRef stride) {
  TORCH_CHECK(s.device() == t.device(), "Attempted to set the storage of a tensor on device ",
              t.device(), " to a storage on ", s.device());
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(s);
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  fit(t);
  return t;
}

Tensor& set_empty(Tensor& t) { return t.set_(at::empty({0}, t.options())); }

at::Scalar item(const Tensor& t) {
  synced("item");
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  return at::native::_local_scalar_dense_cpu(on_host(t));
}

bool takes_data(const Tensor& a, const Tensor& b) {
  auto dense = [](const Tensor& t) {
    return t.layout() == at::kStrided && (t.is_cpu() || ours(t));
  };
  return dense(a) && dense(b);
}

void record_stream(Tensor&, at::Stream) {}

// Every other operator checks its devices as CUDA does, and then runs on the CPU.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& formals = op.schema().arguments();
  std::optional<c10::Device> seen;
  auto key = c10::DispatchKey::CPU;
  size_t i = 0;
  for (const auto& value : torch::jit::last(*stack, formals.size())) {
    const auto& formal = formals[i++];
    auto check = [&](const c10::IValue& v) {
      if (!v.isTensor() || !v.toTensor().defined()) return;
      const auto& t = v.toTensor();
      if (t.is_sparse()) key = c10::DispatchKey::SparseCPU;
      bool written = formal.alias_info() && formal.alias_info()->isWrite();
      if (t.is_cpu() && ((!t.dim() && !written) || (formal.name() == "indices" && value.isList())))
        return;
      TORCH_CHECK(!seen || *seen == t.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  *seen, " and ", t.device(), "! (", name, ")");
      seen = t.device();
    };
    if (value.isList())
      for (const auto& v : value.toListRef()) check(v);
    else
      check(value);
  }
  for (auto* waits : {"aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2"})
    if (name == waits) synced(waits);

  struct Inside {
    Inside() { ++in_kernel; }

    ~Inside() { --in_kernel; }
  } inside;

  // A kernel's own steps are hidden from modes, as on a real device.
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks | c10::autocast_dispatch_keyset);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true, key);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("resize_", resize_to);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", record_stream);
  m.impl("_has_compatible_shallow_copy_type", takes_data);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  for (auto* name : {"abs", "mse_loss", "convolution", "convolution_backward", "native_layer_norm",
                     "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

// A copy resolves these bits itself. Their fallbacks would resolve them by a copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

// Sparse COO tensors, which the gradients of embeddings are.
Tensor copy_sparse(const Tensor& from, const Tensor& to) {
  return const_cast<Tensor&>(to).copy_(from);
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  m.impl("_sparse_coo_tensor_with_dims", at::native::new_with_dims_sparse);
  m.impl("_sparse_coo_tensor_with_dims_and_tensors",
         at::native::new_with_dims_and_tensor_sparse_symint);
  m.impl("empty.memory_format", at::native::empty_sparse);
  m.impl("empty_like", at::native::empty_like_sparse_coo);
  m.impl("clone", at::native::clone_sparse);
  m.impl("copy_", at::native::copy_sparse_wrapper_);
  m.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
  m.impl("_copy_from_and_resize", copy_sparse);
  m.impl("_nnz", at::native::_nnz_sparse);
  m.impl("_indices", at::native::_indices_sparse);
  m.impl("_values", at::native::_values_sparse);
  m.impl("indices", at::native::indices_sparse);
  m.impl("values", at::native::values_sparse);
  m.impl("sparse_dim", at::native::sparse_dim_sparse);
  m.impl("dense_dim", at::native::dense_dim_sparse);
  m.impl("is_coalesced", at::native::is_coalesced_sparse);
  m.impl("_coalesced_", at::native::_coalesced_sparse_);
  // These have a default kernel for dense tensors, which would come before the fallback.
  for (auto* name :
       {"add.Tensor", "add_.Tensor", "mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

// As for CUDA, the question is answered above dispatch, where no subclass hears it.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", takes_data);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace

namespace at::autocast {
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
}  // namespace at::autocast

extern "C" void second_use_handles() { handles = true; }

extern "C" void second_on_sync(void (*f)(const char*)) { on_sync = f; }
