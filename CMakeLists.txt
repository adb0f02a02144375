# Compiles a model's kernels ahead of time with nvcc, for hosts that must not compile at start. No GPU is needed.
#
#   cmake -S . -B build -DMOE_MODELS=qwen3-30b && cmake --build build
#   MOE_LAYER_PREBUILT=build/kernels MOE_LAYER_NO_COMPILE=1 python your_program.py
cmake_minimum_required(VERSION 3.20)
project(moe_layer LANGUAGES NONE)

set(MOE_MODELS granite-1b CACHE STRING "Names in configs/models or paths of config.json files, separated by ';'")
set(MOE_DTYPES bfloat16 CACHE STRING "bfloat16, float16, or both separated by ';'")
set(MOE_ARCHS sm_90a CACHE STRING "Architectures that docs/install.md lists, such as sm_86, separated by ';'")
set(MOE_FORMAT "" CACHE STRING "The routed experts' weight format, such as 'int4 --group-size 32'; empty for dense")
set(MOE_OUTPUT "${PROJECT_BINARY_DIR}/kernels" CACHE PATH "The folder that receives the kernels")

# The planner names the kernels, so the build needs a Python with moe_layer's dependencies.
if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

find_program(MOE_NVCC nvcc
  HINTS ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda "${Python_SITELIB}/nvidia/cu13"
  PATH_SUFFIXES bin
  DOC "The CUDA compiler")
if(NOT MOE_NVCC)
  message(FATAL_ERROR "nvcc was not found. Give -DMOE_NVCC=PATH, or run: pip install '.[nvcc]'")
endif()

if(MOE_FORMAT)
  separate_arguments(format_options UNIX_COMMAND "--format ${MOE_FORMAT}")
endif()

# A kernel's file is named by a hash of its source and headers, so only the planner can tell what is out of date.
# The target therefore always runs, and compiles what is missing on all cores.
add_custom_target(kernels ALL
  COMMAND "${Python_EXECUTABLE}" -m moe_layer.aot
    --models ${MOE_MODELS} --dtypes ${MOE_DTYPES} --archs ${MOE_ARCHS} ${format_options}
    --output "${MOE_OUTPUT}" --nvcc "${MOE_NVCC}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Compiling the kernels of ${MOE_MODELS}"
  USES_TERMINAL VERBATIM)

install(DIRECTORY "${MOE_OUTPUT}/" DESTINATION share/moe_layer/kernels)
