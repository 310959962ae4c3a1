# Adds the portable kernels to the `kernels` target, compiled as HIP.
# CMake finds ROCm's clang; HIPCXX names another, and HIPFLAGS adds flags.
set(CMAKE_HIP_PLATFORM amd)
set(CMAKE_HIP_ARCHITECTURES ${GPU_ARCHITECTURES})
enable_language(HIP)

target_sources(kernels PRIVATE ${GPU_SOURCES})
set_source_files_properties(${GPU_SOURCES} PROPERTIES LANGUAGE HIP COMPILE_OPTIONS "${ROCM_FLAGS}")
set_target_properties(kernels PROPERTIES HIP_ARCHITECTURES "${GPU_ARCHITECTURES}")
target_compile_definitions(kernels PUBLIC TWINATTN_WITH_GPU)
