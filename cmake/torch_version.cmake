# Sets `result` to the version of the LibTorch in `root`, as in 2.14.1.
function(read_torch_version root result)
  file(STRINGS "${root}/include/torch/headeronly/version.h" lines REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  set(${result} ${version} PARENT_SCOPE)
endfunction()
