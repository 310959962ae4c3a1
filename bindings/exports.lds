/* The module's copies of the GPU runtime and the C++ library must not meet the framework's. */
{
  global: PyInit__native;
  local: *;
};
