#pragma once

#include "kernels/attention/params.h"
#include "kernels/core/context.h"

namespace twinattn::attention {

// Lets several blocks each write a part of one row of dq, or of dk and dv, and adds the parts in a fixed
// order.
class GradientParts {
 public:
  // Takes scratch for the gradients that have more than one part.
  GradientParts(const Params& p, const Gradients& g, int query_parts, int key_parts, Context& context);

  // Head h's part n is head h * parts + n of these. Parts are in float32, since they may cancel.
  const Gradients& written() const { return written_; }
  // `beside_previous`: the kernel before does not write the parts, and lets this one start only once they are
  // complete.
  void add_up(bool beside_previous, Context& context) const;

 private:
  const Params& p_;
  const Gradients& g_;
  Gradients written_;
  int query_parts_, key_parts_;
};

}  // namespace twinattn::attention
