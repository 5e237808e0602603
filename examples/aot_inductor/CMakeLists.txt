cmake_minimum_required(VERSION 3.25)
project(run LANGUAGES CXX)

find_package(TorchJagged REQUIRED)
add_executable(run run.cpp)
# The compiled model needs libtorch itself, which the loader does not search for.
target_link_libraries(run PRIVATE TorchJagged::TorchJagged "${TorchJagged_TORCH}/lib/libtorch${CMAKE_SHARED_LIBRARY_SUFFIX}")
