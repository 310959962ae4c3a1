# The Python module, over the `kernels` target.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

# The folder of an installed Python package, found without importing it.
function(find_python_package name result)
  if(NOT ${result})
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util; print(importlib.util.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE missing)
    if(missing)
      message(FATAL_ERROR "The build needs the headers of ${name}: ${Python_EXECUTABLE} -m pip install ${name}")
    endif()
    set(${result} "${folder}" PARENT_SCOPE)
  endif()
endfunction()
find_python_package(nanobind NANOBIND_FOLDER)
find_python_package(jaxlib JAXLIB_FOLDER)
find_package(nanobind CONFIG REQUIRED PATHS "${NANOBIND_FOLDER}/cmake" NO_DEFAULT_PATH)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS bindings/module.cc bindings/xla.cc)
target_compile_options(_native PRIVATE ${HOST_FLAGS})
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_FOLDER}/include")
target_link_libraries(_native PRIVATE kernels)
set(exports "${PROJECT_SOURCE_DIR}/bindings/exports.lds")
target_link_options(_native PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(_native PROPERTIES LINK_DEPENDS "${exports}")

# The process may hold an older C++ library than this compiler's, as under conda or on another distribution.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ HAS_STATIC_LIBSTDCXX)
if(HAS_STATIC_LIBSTDCXX)
  target_link_options(_native PRIVATE -static-libstdc++)
endif()

install(TARGETS _native LIBRARY DESTINATION twinattn)
