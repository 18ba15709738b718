#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "hlo/error.h"
#include "hlo/type.h"

namespace podling::hlo {

// A tensor in the code that the current thread's Builder is writing.
struct Value {
  int32_t id = -1;
  Type type;

  DType dtype() const { return type.dtype; }
  const Ints& shape() const { return type.shape; }
  int64_t rank() const { return std::ssize(type.shape); }
  int64_t numel() const { return product(type.shape); }
  // Negative dimensions count from the end.
  int64_t size(int64_t dim) const { return type.shape.at(dim < 0 ? dim + rank() : dim); }
};
using Values = std::vector<Value>;

// What to tell the user when a condition that only the device can test is false.
struct Complaint {
  enum Kind : uint8_t { kRuntimeError, kIndexError };
  Kind kind = kRuntimeError;
  std::string message;

  bool operator==(const Complaint&) const = default;
};

struct Check {
  int32_t holds = -1;  // the id of a boolean scalar
  Complaint complaint;

  bool operator==(const Check&) const = default;
};

// Finished code that can be pasted into other code. Its values are numbered from 0, parameters
// first, so equal computations have equal fragments.
struct Fragment {
  std::vector<Type> parameters;
  std::vector<Type> results;
  std::vector<int32_t> result_ids;
  std::vector<Check> checks;
  std::string text;
  int32_t id_count = 0;

  bool operator==(const Fragment&) const = default;
};

// The body of a reduction, a comparator or a loop.
struct Region {
  std::vector<Type> parameters;
  std::function<Values(const Values&)> body;
};

// Writes StableHLO. The functions of ops.h use the innermost Builder alive on their thread.
class Builder {
 public:
  Builder();
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  static Builder& current();

  Value parameter(Type type);
  Values emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
              std::string_view attributes = {}, const std::vector<Region>& regions = {});
  Values paste(const Fragment& fragment, const Values& operands);

  void check(const Value& holds, Complaint complaint);
  std::vector<Check> take_checks() { return std::move(checks_); }

  // Products undo a widening, so that the hardware multiplies in the narrow dtype.
  void note_widening(const Value& wide, const Value& narrow) { narrow_[wide.id] = narrow; }
  Value before_widening(const Value& value) const;

  // Drops whatever `results` and the checks do not need. If `used` is given, that includes
  // parameters, and it receives the positions of those that remain.
  Fragment finish(const Values& results, std::vector<size_t>* used = nullptr) const;

 private:
  struct Instruction {
    std::string text;
    std::vector<int32_t> reads;
    std::vector<int32_t> writes;
  };

  std::string print_region(const Region& region, std::vector<int32_t>& reads);

  Builder* outer_;
  int32_t next_id_ = 0;
  int region_depth_ = 0;
  Values parameters_;
  std::vector<Instruction> instructions_;
  std::vector<Check> checks_;
  std::unordered_map<int32_t, Value> narrow_;
};

// An op with one result.
Value emit(std::string_view op, const Values& operands, Type result,
           std::string_view attributes = {});

// "array<i64: 1, 2>".
std::string array_attribute(const Ints& values);

}  // namespace podling::hlo
