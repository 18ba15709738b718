#include "hlo/ops/linalg.h"

namespace podling::hlo {
namespace {

Value emit_fft(std::string_view kind, const Value& x, const Ints& lengths, const Type& result) {
  decline_unless(product(lengths) > 0, "a Fourier transform needs elements");
  if (x.numel() == 0) return full(result.shape, 0, result.dtype);
  const std::string attributes =
      format("fft_type = #stablehlo<fft_type {}>, fft_length = {}", kind, array_attribute(lengths));
  return emit(
      {"stablehlo.fft", attributes, Form::kFourier, {}, static_cast<int64_t>(lengths.size())}, {x},
      result);
}

}  // namespace

Value fft(const Value& x, int64_t rank, bool inverse) {
  require(is_complex(x.dtype()) && rank > 0 && rank <= std::min(x.rank(), kMostFftDims),
          "cannot transform {} dimensions of {}", rank, to_string(x.type));
  return emit_fft(inverse ? "IFFT" : "FFT", x, {x.shape().end() - rank, x.shape().end()}, x.type);
}

Value real_fft(const Value& x) {
  decline_unless(x.dtype() == kF32 || x.dtype() == kF64, "cannot transform {}", to_string(x.type));
  const int64_t length = x.size(-1);
  return emit_fft(
      "RFFT", x, {length},
      {x.dtype() == kF32 ? kC64 : kC128, spliced(x.shape(), x.rank() - 1, {length / 2 + 1})});
}

Value inverse_real_fft(const Value& x, int64_t length) {
  require(is_complex(x.dtype()) && x.size(-1) == length / 2 + 1,
          "{} is not the spectrum of {} real numbers", to_string(x.type), length);
  return emit_fft("IRFFT", x, {length},
                  {real_dtype(x.dtype()), spliced(x.shape(), x.rank() - 1, {length})});
}

Value cholesky(const Value& a) {
  require(is_inexact(a.dtype()) && a.rank() >= 2 && a.size(-1) == a.size(-2), "cannot factor {}",
          to_string(a.type));
  return emit({"stablehlo.cholesky", "lower = true"}, {a}, a.type);
}

Value triangular_solve(const Value& a, const Value& b, Triangle triangle) {
  require(is_inexact(b.dtype()) && b.rank() >= 2 &&
              a.type == Type{b.dtype(), spliced(b.shape(), b.rank() - 1, {b.size(-2)})},
          "cannot solve {} for {}", to_string(a.type), to_string(b.type));
  const std::string attributes = format(
      "left_side = true, lower = {}, unit_diagonal = {}, "
      "transpose_a = #stablehlo<transpose NO_TRANSPOSE>",
      !triangle.upper, triangle.unit_diagonal);
  return emit({"stablehlo.triangular_solve", attributes}, {a, b}, b.type);
}

}  // namespace podling::hlo
