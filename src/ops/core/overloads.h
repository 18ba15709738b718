// LOWER_AS(function, names[, traits]); registers a named function, such as one instance of a
// template that serves an op's 1d, 2d and 3d forms.
#pragma once

#include "ops/core/lowering.h"

#define LOWER_AS(function, ...) \
  PODLING_REGISTER(__COUNTER__) = detail::Registration(__VA_ARGS__) + &function
