// The three Fourier transforms that torch.fft and stft are made of.
#include <algorithm>
#include <cmath>

#include "hlo/ops/linalg.h"
#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

enum class Normalization : uint8_t { kNone, kByRootOfLength, kByLength };

// In the order given, since a real transform halves the last.
Ints values_of(const std::vector<Dim>& dims) { return {dims.begin(), dims.end()}; }

Value complex_transform(Value x, Ints dims, bool inverse) {
  std::ranges::sort(dims);
  while (!dims.empty()) {
    const int64_t count = std::min(std::ssize(dims), kMostFftDims);
    const Ints group(dims.end() - count, dims.end());
    const Ints order = concat(other_dims(x.rank(), group), group);
    x = transpose(fft(transpose(x, order), count, inverse), inverse_permutation(order));
    dims.resize(dims.size() - count);
  }
  return x;
}

// Also takes out the division that XLA's inverse transforms make.
Value normalize(const Value& x, const Ints& lengths, int64_t normalization, bool inverse) {
  const auto kind = static_cast<Normalization>(normalization);
  double exponent = inverse ? 1 : 0;
  if (kind != Normalization::kNone) exponent -= kind == Normalization::kByLength ? 1 : 0.5;
  if (exponent == 0) return x;
  const double factor = std::pow(static_cast<double>(product(lengths)), exponent);
  return is_complex(x.dtype()) ? complex(real(x) * factor, imag(x) * factor) : x * factor;
}

LOWER("_fft_c2c")(Value x, std::vector<Dim> listed, int64_t normalization, bool forward) {
  const Ints dims = values_of(listed);
  return normalize(complex_transform(x, dims, !forward), pick(x.shape(), dims), normalization,
                   !forward);
};

LOWER("_fft_r2c")(Value x, std::vector<Dim> listed, int64_t normalization, bool one_sided) {
  require(!listed.empty() && (x.dtype() == kF32 || x.dtype() == kF64),
          "a transform needs a dimension of float32 or float64");
  Ints dims = values_of(listed);
  const Ints lengths = pick(x.shape(), dims);
  if (one_sided) {
    const int64_t last = x.rank() - 1;
    x = move_dim(real_fft(move_dim(x, dims.back(), last)), last, dims.back());
    dims.pop_back();
  }
  x = complex_transform(convert(x, result_dtype()), dims, /*inverse=*/false);
  return normalize(x, lengths, normalization, /*inverse=*/false);
};

LOWER("_fft_c2r")(Value x, std::vector<Dim> listed, int64_t normalization, int64_t length) {
  require(!listed.empty(), "a transform needs a dimension");
  const Ints dims = values_of(listed);
  const int64_t last = x.rank() - 1;
  x = slice_in_dim(x, dims.back(), 0, length / 2 + 1);
  x = move_dim(complex_transform(x, {dims.begin(), dims.end() - 1}, /*inverse=*/true), dims.back(),
               last);
  // Frequencies that are their own mirror image must be real; backends differ if they are not.
  const Value frequency = iota(x.shape(), last, kI32);
  x = complex(real(x), select((frequency == 0) | (2 * frequency == length), 0, imag(x)));
  x = move_dim(inverse_real_fft(x, length), last, dims.back());
  return normalize(x, pick(x.shape(), dims), normalization, /*inverse=*/true);
};

}  // namespace
}  // namespace podling::ops
