// StableHLO as data: what lowerings write, passes rewrite and hlo/ir/module.h prints.
#pragma once

#include <any>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "hlo/ir/error.h"
#include "hlo/ir/type.h"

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

std::vector<Type> types_of(const Values& values);

// What to tell the user when a condition that only the device can test is false.
struct DeviceAssert {
  enum Kind : uint8_t { kRuntimeError, kIndexError };
  Kind kind = kRuntimeError;
  std::string message;

  bool operator==(const DeviceAssert&) const = default;
};

struct Check {
  int32_t holds = -1;  // the id of a boolean scalar
  DeviceAssert assertion;
};

// Gives each dimension of each operand and result a factor, as Shardy's sharding rules do. The
// dimensions of one factor can be split together. A factor that a result lacks is reduced over.
struct Rule {
  static constexpr int64_t kWhole = -1;  // a dimension that cannot be split

  std::vector<Ints> operands;
  std::vector<Ints> results;
};

// A function that something else has lowered, which a program calls by name.
struct Function {
  std::string name;
  std::string text;  // its definition, and those of the functions that it calls
  std::vector<Type> results;
  std::string origin;  // the user's line, if it is theirs
};
using FunctionPtr = std::shared_ptr<const Function>;

// What passes know of an operation. The type of its `detail` stands beside each.
enum class Form : uint8_t {
  kOther,
  kConstant,  // int64_t, for an integer or boolean scalar
  kIota,
  kElementwise,  // Primitive, for those that hlo/ir/affine.h and its users follow
  kReshape,
  kTranspose,
  kBroadcast,
  kReduce,
  kSum,
  kDot,  // Precision
  kConvolution,
  kGather,
  kScatter,
  kUpdateSlice,
  kPadded,      // an op that puts a number around its first operands, and perhaps not zero
  kFourier,     // int64_t: how many of the last dimensions it transforms
  kConstraint,  // ShardingPtr
  kToLocal,     // ShardingPtr
  kToGlobal,    // ShardingPtr
  kComposite,   // Composite
};

enum class Primitive : uint8_t {
  kConvert,
  kSelect,
  kAnd,
  kAdd,
  kSubtract,
  kMultiply,
  kEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
};

// An op and its attributes.
struct Operation {
  std::string name;
  std::string attributes;
  Form form = Form::kOther;
  Rule rule;  // empty where rule_of() works it out
  std::any detail;
  double flops = 0;  // of its products, and those of its regions
  // Its effects, which include those of its regions.
  bool communicates = false;
  std::vector<FunctionPtr> callees;
};

// Where the user's program asked for an instruction.
struct Location {
  std::string name;  // for XLA's profiles; any text
  int32_t stack = 0;
};
using LocationPtr = std::shared_ptr<const Location>;

struct Instruction {
  std::shared_ptr<const Operation> operation;
  // The last `captured` of these are not arguments: its regions read them.
  Values operands;
  size_t captured = 0;
  Values results;
  std::string regions;  // printed
  LocationPtr location;

  Form form() const { return operation->form; }
  // Null if it has another.
  template <typename Detail>
  const Detail* detail() const {
    return std::any_cast<Detail>(&operation->detail);
  }
  bool is(Primitive primitive) const {
    const auto* own = detail<Primitive>();
    return own != nullptr && *own == primitive;
  }
};

// Empty if its dimensions do not correspond, as in a reshape. It may leave out the last operands.
Rule rule_of(const Instruction& instruction);

// Finished code that can be pasted into other code. Its values are numbered from 0, parameters
// first, so equal computations print equally.
struct Fragment {
  std::vector<Type> parameters;
  std::vector<Type> results;
  std::vector<int32_t> result_ids;
  std::vector<Instruction> instructions;
  int32_t id_count = 0;

  // Its effects.
  std::vector<Check> checks;
  bool communicates = false;
  std::vector<FunctionPtr> callees;

  bool has(Form form) const;
};

}  // namespace podling::hlo
