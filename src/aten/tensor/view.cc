#include "aten/tensor/view.h"

#include "aten/tensor/dtype.h"
#include "aten/tensor/storage.h"
#include "graph/program/offsets.h"

namespace podling::aten {
namespace {

// All that a read or write depends on, but for the offset. It holds no tensor, because the forms of
// its op are written later, when a step is compiled.
class View {
 public:
  View(const at::TensorBase& tensor, hlo::DType read, std::optional<hlo::DType> given)
      : geometry_{tensor.sizes().vec(), tensor.strides().vec()},
        count_(storage_numel(tensor)),
        read_(read),
        writes_(given.has_value()),
        conjugated_(tensor.is_conj()),
        negated_(tensor.is_neg()) {
    const Cell& cell = cell_of(tensor);
    held_ = cell.value != nullptr;
    retyped_ = cell.dtype != tensor.scalar_type();
    cell_dtype_ = cell.dtype;
    cell_ = {{cell.sizes.begin(), cell.sizes.end()}, {cell.strides.begin(), cell.strides.end()}};
    // Seen as booleans, the rest of another dtype's storage would be rounded to 0 and 1.
    const bool as_bytes = tensor.scalar_type() == c10::kBool && held_ && retyped_;
    dtype_ = as_bytes ? c10::kByte : tensor.scalar_type();
    if (held_) parameters_.push_back({cell.value->dtype, cell_.sizes});
    if (given) parameters_.push_back({*given, geometry_.sizes});
  }

  Move plan(std::optional<int64_t> offset) const {
    Move move{.last_offset = count_ - geometry_.end(), .dtype = dtype_};
    hlo::Builder builder;
    const ops::Stored stored =
        storage(held_ ? hlo::Values{builder.parameter(parameters_[0])} : hlo::Values());
    move.strides = stored.strides;
    if (offset || move.last_offset == 0) {
      move.op = fixed(offset.value_or(0));
    } else {
      const auto view = std::make_shared<const View>(*this);
      move.op = shifted(/*aligned=*/false,
                        std::make_shared<const graph::Slide>(graph::Slide{
                            [view](int64_t at) { return view->fixed(at); },
                            [view] { return view->shifted(/*aligned=*/true, nullptr); },
                            alignment_test(stored, geometry_)}));
    }
    return move;
  }

 private:
  graph::OpPtr fixed(int64_t offset) const {
    return graph::make_op(parameters_, [&](const hlo::Values& operands) {
      return apply(operands, {geometry_.sizes, geometry_.strides, offset}, std::nullopt);
    });
  }

  graph::OpPtr shifted(bool aligned, std::shared_ptr<const graph::Slide> slide) const {
    std::vector<hlo::Type> types = parameters_;
    // A shrunken storage still has its longer value.
    const int64_t longest = std::max(count_, hlo::product(cell_.sizes));
    types.push_back({longest > INT32_MAX ? hlo::kI64 : hlo::kI32, {}});
    const auto body = [&](const hlo::Values& operands) {
      return apply(operands, geometry_, ops::Shift{operands.back(), aligned});
    };
    return graph::make_op(types, body, std::move(slide));
  }

  hlo::Value apply(const hlo::Values& operands, const ops::Geometry& view,
                   const std::optional<ops::Shift>& shift) const {
    const ops::Stored stored = storage(operands);
    if (!writes_) return apply_bits(convert(read_view(stored, view, shift), read_));
    const hlo::Value elements = convert(operands[held_ ? 1 : 0], stored.value.dtype());
    return write_view(stored, view, apply_bits(elements), shift);
  }

  // The whole storage, as elements of dtype_.
  ops::Stored storage(const hlo::Values& operands) const {
    if (!held_) {
      // A fresh tensor's cell has its layout, which partial writes should keep.
      const bool shaped = !retyped_ && hlo::product(cell_.sizes) == count_;
      if (!shaped) return {hlo::full({count_}, 0, read_), {1}};
      return {hlo::full(cell_.sizes, 0, read_), cell_.strides};
    }
    ops::Stored stored{operands[0], cell_.strides};
    if (retyped_) {
      stored.value = convert(stored.value, to_dtype(cell_dtype_));
      stored = reinterpret(stored, to_dtype(dtype_));
    }
    return extend(stored, count_);
  }

  // Lazy conjugation and negation are their own inverses, so reads and writes apply the same.
  hlo::Value apply_bits(hlo::Value x) const {
    if (conjugated_) x = conj(x);
    return negated_ ? -x : x;
  }

  ops::Geometry geometry_, cell_;
  int64_t count_;  // of the storage's elements
  hlo::DType read_;
  c10::ScalarType dtype_, cell_dtype_;
  bool writes_, conjugated_, negated_, held_, retyped_;
  std::vector<hlo::Type> parameters_;
};

}  // namespace

Move plan_move(const at::TensorBase& tensor, hlo::DType read, std::optional<hlo::DType> given,
               bool any_offset) {
  const View view(tensor, read, given);
  require_fits_storage(tensor);
  return view.plan(any_offset ? std::nullopt : std::optional(tensor.storage_offset()));
}

}  // namespace podling::aten
