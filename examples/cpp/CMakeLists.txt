cmake_minimum_required(VERSION 3.25)
project(pooling LANGUAGES CXX)

find_package(TorchJagged REQUIRED)
add_executable(pooling pooling.cpp)
target_link_libraries(pooling PRIVATE TorchJagged::TorchJagged)
