#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "hlo/ir/fragment.h"
#include "hlo/ir/scoped.h"

namespace podling::hlo {

// The body of a reduction, a comparator or a loop.
struct Region {
  std::vector<Type> parameters;
  std::function<Values(const Values&)> body;
  const char* terminator = "stablehlo.return";
};

// Writes StableHLO. The functions of ops.h use the innermost Builder alive on their thread.
class Builder : public Scoped<Builder> {
 public:
  static Builder& current();

  Value parameter(Type type);
  Values emit(Operation operation, const Values& operands, const std::vector<Type>& results,
              const std::vector<Region>& regions = {});
  // An instruction of another builder's, on these operands and with results of these types.
  Values copy(const Instruction& original, Values operands, const std::vector<Type>& results);
  Values paste(const Fragment& fragment, const Values& operands);

  // Of the instructions that are written from now on.
  void set_location(LocationPtr location) { location_ = std::move(location); }
  // Null for a parameter. It is valid until the next instruction is written.
  const Instruction* definition(const Value& value) const;

  void check(const Value& holds, DeviceAssert assertion);
  std::vector<Check> take_checks() { return std::move(checks_); }

  // Products undo a widening, so that the hardware multiplies in the narrow dtype.
  void note_widening(const Value& wide, const Value& narrow) { narrow_[wide.id] = narrow; }
  Value before_widening(const Value& value) const;

  // Drops whatever `results` and the checks do not need. If `used` is given, that includes
  // parameters, and it receives the positions of those that remain.
  Fragment finish(const Values& results, std::vector<size_t>* used = nullptr) const;

 private:
  // Adds what the region captures, and its effects, to the instruction that will hold it.
  void add_region(const Region& region, Instruction& holder, Operation& operation);
  Values append(Instruction instruction, const std::vector<Type>& results);

  int32_t next_id_ = 0;
  int region_depth_ = 0;
  Values parameters_;
  std::vector<Instruction> instructions_;
  std::vector<int32_t> definitions_;  // by id: the position of its instruction, or -1
  std::vector<Check> checks_;
  LocationPtr location_;
  std::unordered_map<int32_t, Value> narrow_;
};

// An op with one result.
Value emit(Operation operation, const Values& operands, Type result);

// What `body` writes, given parameters of these types.
Fragment write_fragment(const std::vector<Type>& parameters,
                        const std::function<Values(const Values&)>& body);

// "array<i64: 1, 2>".
std::string array_attribute(const Ints& values);

}  // namespace podling::hlo
