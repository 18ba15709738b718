// What is done to a whole program between the tape and the compiler.
#pragma once

#include "hlo/ir/module.h"
#include "hlo/ir/target.h"

namespace podling::passes {

struct Options {
  bool allows_kernels = true;
  // Whether a weight that was gathered for the forward pass may stay for the backward pass.
  bool may_keep_weights = true;
  // For a compiler that only estimates: users' functions, which may hold kernels, give zeros.
  bool omits_users_functions = false;
};

struct Report {
  struct Decline {
    std::string op;
    std::string reason;
    int32_t stack = 0;
  };

  std::vector<std::string> kernels;  // one for each call
  std::vector<Decline> declines;
  bool keeps_weights = false;
};

// Afterwards the module holds no composite.
Report run(hlo::Module& module, const hlo::Target& target, const Options& options);

}  // namespace podling::passes
