// XLA's door to the op table. Its attributes:
//   op            the op's name
//   tensor_names  space-separated
//   views         for each name: buffer, element offset, rank, shape..., strides... Buffers count
//                 the operands and then the results, so several tensors may be slices of one buffer.
//   number_names  space-separated
//   numbers       their values
//   threads       the most CPU threads to use, which the scratch was sized for
//   program       optional; the op sees it as a tensor of bytes in host memory
// The last result is the scratch.
#include "bindings/xla.h"

#include "kernels/core/error.h"
#include "kernels/gpu/runtime.h"
#include "kernels/ops.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace twinattn {
namespace {

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return DType::boolean;
    case ffi::U8:
      return DType::uint8;
    case ffi::U32:
      return DType::uint32;
    case ffi::S32:
      return DType::int32;
    case ffi::S64:
      return DType::int64;
    case ffi::F16:
      return DType::float16;
    case ffi::BF16:
      return DType::bfloat16;
    case ffi::F32:
      return DType::float32;
    case ffi::F64:
      return DType::float64;
    default:
      fail(Fault::type, "unsupported XLA element type ", int(type));
  }
}

std::string_view next_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return word;
}

template <class T>
class Reader {
 public:
  explicit Reader(ffi::Span<const T> values) : values_(values) {}
  T next() {
    require(position_ < values_.size(), "an attribute of the custom call is too short");
    return values_[position_++];
  }

 private:
  ffi::Span<const T> values_;
  size_t position_ = 0;
};

ffi::AnyBuffer buffer_at(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                         size_t index) {
  require(index < operands.size() + results.size(), "the custom call has no buffer ", index);
  if (index < operands.size()) return operands.get<ffi::AnyBuffer>(index).value();
  return *results.get<ffi::AnyBuffer>(index - operands.size()).value();
}

void read_view(const ffi::AnyBuffer& buffer, Reader<int64_t>& views, Tensor& tensor) {
  const int64_t offset = views.next(), rank = views.next();
  require(rank >= 0 && rank <= kMaxRank, tensor.name, " must have at most ", kMaxRank, " axes, got ", rank);
  tensor.dtype = dtype_of(buffer.element_type());
  tensor.data = static_cast<char*>(buffer.untyped_data()) + offset * size_of(tensor.dtype);
  tensor.rank = int(rank);
  for (int axis = 0; axis < rank; ++axis) tensor.shape[axis] = views.next();
  int64_t last = offset;
  bool forward = offset >= 0;
  for (int axis = 0; axis < rank; ++axis) {
    tensor.strides[axis] = views.next();
    forward &= tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  require(forward && (tensor.size() == 0 || last < int64_t(buffer.element_count())), tensor.name,
          " of shape ", tensor, " does not fit its buffer of ", buffer.element_count(), " elements");
}

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  require(value.has_value(), "the custom call lacks the attribute ", name);
  return value.value();
}

void run(Context context, const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
         const ffi::Dictionary& attributes) {
  Arguments arguments;
  Reader views(attribute<ffi::Span<const int64_t>>(attributes, "views"));
  for (auto names = attribute<std::string_view>(attributes, "tensor_names"); !names.empty();) {
    const ffi::AnyBuffer buffer = buffer_at(operands, results, views.next());
    read_view(buffer, views, arguments.add_tensor(next_word(names)));
  }
  if (attributes.contains("program")) {
    const auto code = attribute<std::string_view>(attributes, "program");
    arguments.add_tensor("program") = {"program", const_cast<char*>(code.data()), DType::uint8,
                                       1,         {int64_t(code.size())},         {1}};
  }
  Reader numbers(attribute<ffi::Span<const double>>(attributes, "numbers"));
  for (auto names = attribute<std::string_view>(attributes, "number_names"); !names.empty();) {
    arguments.add_number(next_word(names), numbers.next());
  }
  context.threads = int(clamp<int64_t>(attribute<int64_t>(attributes, "threads"), 1, context.threads));

  const auto op = attribute<std::string_view>(attributes, "op");
  const ffi::AnyBuffer scratch = buffer_at(operands, results, operands.size() + results.size() - 1);
  if (const size_t needed = run_op(op, arguments, context, scratch.untyped_data(), scratch.size_bytes())) {
    fail(Fault::runtime, op, ": needs ", needed, " bytes of scratch, got ", scratch.size_bytes());
  }
}

template <class... Parts>
ffi::Error run_and_report(const Parts&... parts) {
  try {
    run(parts...);
    return ffi::Error::Success();
  } catch (const Error& error) {
    const bool callers_fault = error.fault() != Fault::runtime;
    return {callers_fault ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal, error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

ffi::Error run_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  const Context context{Platform::cpu, Context::kAnyDevice, nullptr, std::max(int(pool.num_threads()), 1)};
  return run_and_report(context, operands, results, attributes);
}

ffi::Error run_on_gpu(void* stream, int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  return run_and_report(Context{gpu::built_platform(), device, stream}, operands, results, attributes);
}

XLA_FFI_DEFINE_HANDLER(kCpuHandler, run_on_cpu,
                       ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

auto gpu_signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

XLA_FFI_DEFINE_HANDLER(kGpuHandler, run_on_gpu, gpu_signature());
XLA_FFI_DEFINE_HANDLER(kCapturableGpuHandler, run_on_gpu, gpu_signature(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

XlaApiVersion xla_api_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

void* xla_handler(bool on_gpu, bool capturable) {
  return reinterpret_cast<void*>(!on_gpu ? kCpuHandler : capturable ? kCapturableGpuHandler : kGpuHandler);
}

}  // namespace twinattn
