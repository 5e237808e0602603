#pragma once

#include "core/torch.h"

namespace jagged {

// Defines an op that is made of others. torch.func's transforms see those, and not the op.
template <class Function>
void define_decomposed(torch::Library& library, const char* schema, Function* function) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function),
              {at::Tag::pt2_compliant_tag});
  const std::string name(schema, std::string_view(schema).find('('));
  library.impl(name.c_str(), c10::DispatchKey::FuncTorchDynamicLayerFrontMode, function);
}

// Defines an op that makes a jagged tensor from dense ones and sizes. As with a rule, a dispatch
// mode sees the ops that it calls and never the op itself. Only torch.export, which intercepts
// calls earlier, sees the op.
template <class Function>
void define_like_rule(torch::Library& library, const char* schema, Function* function) {
  define_decomposed(library, schema, function);
  const std::string name(schema, std::string_view(schema).find('('));
  library.impl(name.c_str(), c10::DispatchKey::PythonTLSSnapshot, function);
}

} // namespace jagged
