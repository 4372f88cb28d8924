# The CPU extension. If any of this fails, pyproject.toml installs the package without it.
cmake_minimum_required(VERSION 3.18...3.31)
project(amp_kit LANGUAGES CXX)

option(AMP_KIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(kernels/cpu/isas.cmake)

if(AMP_KIT_SANITIZE)
  # Line tables are all that a report needs, and the inlined kernels compile slowly as it is.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_cpu NOMINSIZE kernels/cpu/module.cpp kernels/cpu/rows.cpp kernels/cpu/watch.cpp)
add_kernels(_cpu)
target_compile_definitions(_cpu PRIVATE AMP_KIT_THREADED=$<BOOL:${OpenMP_CXX_FOUND}>)
install(TARGETS _cpu LIBRARY DESTINATION amp_kit/ops)
