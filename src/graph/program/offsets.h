// A tape leaves the offsets of views open. A program has each as a constant until it has been seen
// to move, because static slices fuse and shard better, and from then on takes it at run time.
#pragma once

#include "graph/cache.h"
#include "graph/recording/step.h"

namespace podling::graph {

// The better forms of a view op. Its own fragment serves any offset, which is its last operand.
struct Slide {
  // Has no such operand.
  std::function<OpPtr(int64_t offset)> fixed;
  // Keeps the storage's dimensions, and serves only the offsets that are aligned with them.
  std::function<OpPtr()> aligned;
  std::function<bool(int64_t offset)> is_aligned;
};

// A view op that a step's program needs. It points into the step.
struct View {
  size_t op;
  const Ref* operands;
  Ref input;  // its offset
  const Slide* slide;
  int64_t collective;  // the first that depends on it, if any does
};
using Views = std::vector<View>;

// Those that collectives depend on, and the others.
std::array<Views, 2> live_views(const Step& step);
int64_t offset_in(const Step& step, Ref input);

// The offsets that one sequence of views has had.
struct Course;

// How one program gets its offsets.
class Offsets {
 public:
  // Whether that program is the one for this step, which has its code.
  bool admit(const Step& step) const;
  // The step with each view in the form that the program has.
  Step settle(const Step& step) const;

 private:
  friend class OffsetHistory;

  // The offset in `input` is `distance` more than that in `base`, or than 0.
  struct Binding {
    size_t op;
    Ref input;
    std::optional<Ref> base;
    int64_t distance = 0;
    bool aligned = false;
    OpPtr form;
  };

  std::vector<Binding> bindings_;  // by ascending op
  // The courses that other replicas follow too, with their revisions at the time.
  std::vector<std::pair<std::shared_ptr<const Course>, uint64_t>> shared_;
};
using OffsetsPtr = std::shared_ptr<const Offsets>;

// What it decides for a step with collectives depends only on the earlier steps with the same ones,
// so a replica that has also printed or logged still reaches the program of the others.
class OffsetHistory {
 public:
  OffsetHistory();
  // For a step that must be compiled.
  OffsetsPtr decide(const Step& step);

 private:
  Cache<std::vector<uint64_t>, std::shared_ptr<Course>> courses_;
};

// For each op its id, mixed with its offset if it has one.
std::vector<int32_t> ids_with_offsets(const Step& step);

}  // namespace podling::graph
