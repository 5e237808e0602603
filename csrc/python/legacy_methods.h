// Three of torch's built-in methods take a tensor's highest dispatch key for its device, and have
// no hook: new, new_tensor, and isinstance with a type such as torch.FloatTensor.
#pragma once

namespace jagged {

// From now on, they get a marked tensor without its marks. Other tensors see no change.
void unmark_for_legacy_methods();

} // namespace jagged
