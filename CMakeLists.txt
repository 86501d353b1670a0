cmake_minimum_required(VERSION 3.18)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# An older compiler, or a new one with an old standard library, would fail minutes later with pages of template errors.
set(oldest_GNU 11)
set(oldest_Clang 13)
set(needed "Tokenmill needs GCC ${oldest_GNU} or newer, or Clang ${oldest_Clang} or newer")
set(found "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})")
set(remedy "Install one, and name it in the variable CXX, as in `CXX=g++-12 pip install .`")
set(oldest "${oldest_${CMAKE_CXX_COMPILER_ID}}")
if(WIN32)
  message(FATAL_ERROR "Tokenmill does not build on Windows. Use WSL.")
elseif(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR (oldest AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest))
  message(FATAL_ERROR "${needed}, and the compiler here is ${found}. ${remedy}")
endif()
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <algorithm>
  #include <bit>
  #include <span>
  int main() { int v[1] = {}; return std::ranges::is_sorted(std::span(v)) + std::bit_cast<int>(0.0f); }
]] HAS_CXX20_LIBRARY)
if(NOT HAS_CXX20_LIBRARY)
  message(FATAL_ERROR "The C++ standard library of ${found} lacks parts of C++20 that Tokenmill needs. "
    "On Linux, install GCC ${oldest_GNU} or newer, whose library Clang uses too. On macOS, update Xcode's command-line tools.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The compiler may not fuse multiplies and adds by itself: it would do so differently from one tile shape to the
# next, and a request's result would then depend on its batch.
# There is no -mtune, because it gains nothing on Zen 3.
set(options -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(TOKENMILL_SANITIZE)  # see scripts/check-kernels
  list(APPEND options -O1 -g1 -fsanitize=${TOKENMILL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TOKENMILL_SANITIZE})
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/bindings/module.cpp
  csrc/bindings/ops.cpp
  csrc/bindings/search.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/self_test.cpp
  csrc/runtime/attention.cpp
  csrc/runtime/attention_heads.cpp
  csrc/runtime/convolution.cpp
  csrc/runtime/encoder_attention.cpp
  csrc/runtime/experts.cpp
  csrc/runtime/head_ops.cpp
  csrc/runtime/product.cpp
  csrc/runtime/program.cpp
  csrc/runtime/recurrence.cpp
  csrc/runtime/rotary.cpp
  csrc/runtime/row_ops.cpp
  csrc/runtime/sampler.cpp
  csrc/runtime/sampling.cpp
  csrc/runtime/thread_pool.cpp
  csrc/weights/stored_blocks.cpp
  csrc/weights/matrix.cpp
  csrc/weights/pack.cpp)
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE ${options})
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, compiled once per instruction set. Keep them in this order: where two objects hold the same inline
# function, the linker keeps the first, and that copy must run on every processor.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/instance.cpp)
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE TOKENMILL_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${options} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

# A compiler or assembler that does not know a newer set leaves it out. It is tried on one instruction.
function(add_kernels_if_known isa instruction)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" KNOWS_${isa})
  if(KNOWS_${isa})
    add_kernels(${isa} ${ARGN})
    set_property(SOURCE csrc/kernels/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS TOKENMILL_BUILT_${isa})
  endif()
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels_if_known(avx_vnni "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" ${avx2} -mavxvnni)
  add_kernels_if_known(amx "tilerelease" ${avx512} -mavx512vnni -mamx-tile -mamx-int8 -DTOKENMILL_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
  add_kernels_if_known(i8mm "smmla v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod+i8mm -DTOKENMILL_I8MM)
endif()

install(TARGETS _native LIBRARY DESTINATION tokenmill)
