// Frame-aware attention.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

struct Pfa {
  Index batch, count, tokens;
  Matrix frames;  // a row for each token
  Matrix keys;    // a row for each frame
  Matrix text, mask;
  float inverse_temperature;
  bool mean;
  float* weights;
};

struct PfaBackward {
  Matrix dout, dframes;
  const float* dweights;
  Matrix dkeys;  // added to: it may be the CLS rows of dframes
  float* dtext;
};

PYFACT_KERNEL(pfa_forward, const Pfa&, Matrix out)
PYFACT_KERNEL(pfa_backward, const Pfa&, const PfaBackward&)

}  // namespace pyfact
