// The pass between the two products of a head's cross-entropy.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

// What the slices of the vocabulary have shown of one row so far. The sums leave out the label.
struct Tally {
  float top, total, moment, picked;
};

struct LossSlice {
  Matrix y;  // the head's output, in fp32; it is written over
  Index start;
  const Index* labels;
  float scale;
  bool is_capped;
  float cap;
  Tally* tallies;
  Matrix shares;  // gets exp(logit - top) times the logit's slope; it may be y
  Matrix pull;    // earlier shares times the weight, which fade as the top rises
};

PYFACT_KERNEL(tally_slice, const LossSlice&)

}  // namespace pyfact
