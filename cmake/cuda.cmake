# Adds the portable and the Hopper kernels to the `kernels` target.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(gencode "")
foreach(architecture IN LISTS GPU_ARCHITECTURES)
  string(REPLACE "sm_" "compute_" virtual "${architecture}")
  list(APPEND gencode "-gencode=arch=${virtual},code=${architecture}")
endforeach()
list(APPEND gencode "-gencode=arch=${virtual},code=${virtual}")

set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES OFF)
target_sources(kernels PRIVATE ${GPU_SOURCES})
set_source_files_properties(${GPU_SOURCES} PROPERTIES COMPILE_OPTIONS "${CUDA_FLAGS};${gencode}")
target_compile_definitions(kernels PUBLIC TWINATTN_WITH_GPU)

if("sm_90" IN_LIST GPU_ARCHITECTURES AND HOPPER_SOURCES)
  target_sources(kernels PRIVATE ${HOPPER_SOURCES})
  set_source_files_properties(${HOPPER_SOURCES} PROPERTIES COMPILE_OPTIONS "${CUDA_FLAGS};${HOPPER_FLAGS}")
  target_compile_definitions(kernels PUBLIC TWINATTN_WITH_HOPPER)
endif()
