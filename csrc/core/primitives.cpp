#include "core/primitives.h"

namespace jagged::prim {

void Handle::call(torch::jit::Stack& stack) const {
  const auto find = [&] {
    return c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("jagged::", name_).c_str(), "");
  };
  op_.get(find).callBoxed(stack);
}

} // namespace jagged::prim
