// Finds the stretches of ops that stay the same while the rest of a step keeps changing.
#pragma once

#include <deque>
#include <list>

#include "graph/cache.h"
#include "graph/recording/step.h"

namespace podling::graph {

// A step with as many ops as this many earlier forms of it, or else the next after this many, is
// taken to vary. An ordinary loop has a few forms too: its first step, or one that also logs.
inline constexpr size_t kFormsOfOneLength = 2;
inline constexpr size_t kFormsOfAnyLength = 5;

// Tells when what varied has come to rest for so long that one program is worth its compile.
class Streak {
 public:
  bool is_steady(uint64_t digest);

 private:
  uint64_t digest_ = 0;
  int length_ = 0;
};

// Some of a step's ops, without their wiring. An op that is repeated, such as for each tensor of a
// list, is one entry.
struct Outline {
  Outline(const Step& step, std::span<const size_t> chosen);
  size_t size() const { return ids.size(); }

  std::vector<int64_t> ids;     // with the count in the upper half
  std::vector<uint32_t> names;  // hashed
  // How many of these come before each entry, and then how many there are.
  std::vector<uint32_t> ops;
  std::vector<uint32_t> products;
  uint64_t digest;
  uint64_t program = 0;  // its number, if the step was compiled whole
  bool is_reused = false;
};

// Of an outline's entries, or of its ops.
struct Stretch {
  size_t begin;
  size_t end;
};
using Stretches = std::vector<Stretch>;  // ascending

// What it decides follows from the outlines that the steps have had, and not from which of them had
// a program. So ranks that run the same decide alike, whatever else they have recorded or unloaded.
class StretchHistory {
 public:
  StretchHistory();
  // For a step with no program: its stretches of ops, or none if it should be compiled whole.
  Stretches find(Outline outline);
  // Of the step that it was last asked about.
  void note_program(uint64_t number);
  void note_reuse(uint64_t program);

 private:
  struct Known {
    std::vector<int64_t> ids;
    Streak streak;
  };

  // These give none, unless they are most of the step.
  Stretches recall(const Outline& outline);
  Stretches compare_by_position(const Outline& outline);
  Stretches compare_by_search(const Outline& outline) const;
  void learn(const Outline& outline, const Stretches& stretches);

  std::deque<Outline> recent_;  // newest first
  bool awaits_program_ = false;
  std::list<Known> known_;  // the last to be used first
  Cache<uint64_t, bool, std::hash<uint64_t>> whole_;
  Cache<int64_t, bool, std::hash<int64_t>> varying_ops_;
};

}  // namespace podling::graph
