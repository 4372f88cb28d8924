# add_kernels(target) links in one copy of the kernels for each instruction set of the processor
# family. The target picks one at run time.

# Only GCC on Linux links the OpenMP runtime that torch has already loaded. A second runtime would
# fight torch's for the cores, or on macOS abort the process. Without one, the kernels use one thread.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP COMPONENTS CXX)
endif()

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR is wrong for 32-bit, universal and Rosetta builds.
include(CheckCXXSymbolExists)
if(NOT MSVC)
  check_cxx_symbol_exists(__x86_64__ "" AMP_KIT_X86_64)
  check_cxx_symbol_exists(__aarch64__ "" AMP_KIT_AARCH64)
endif()

function(add_isa target name)
  add_library(isa_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/launch.cpp)
  target_include_directories(isa_${name} PUBLIC ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/..)
  target_compile_features(isa_${name} PUBLIC cxx_std_17)
  target_compile_definitions(isa_${name} PRIVATE AMP_KIT_ISA_${name} AMP_KIT_LAUNCH=launch_${name})
  if(NOT MSVC)
    # No fused multiply-add, so that every instruction set rounds alike.
    target_compile_options(isa_${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(isa_${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(${target} PRIVATE isa_${name})
  target_compile_definitions(${target} PRIVATE AMP_KIT_HAS_${name})
endfunction()

function(add_kernels target)
  add_isa(${target} portable)
  if(AMP_KIT_X86_64 OR AMP_KIT_AARCH64)
    target_compile_definitions(isa_portable PRIVATE AMP_KIT_LAST_RESORT)
  endif()
  if(AMP_KIT_X86_64)
    add_isa(${target} avx2 -mavx2 -mf16c)
    add_isa(${target} avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  elseif(AMP_KIT_AARCH64)
    add_isa(${target} neon)
  endif()
endfunction()
