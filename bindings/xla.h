#pragma once

namespace twinattn {

struct XlaApiVersion {
  int major, minor;
};

// The version of the FFI headers that the handlers were built against.
XlaApiVersion xla_api_version();

// An XLA_FFI_Handler that serves every op. XLA may record a capturable one into a GPU graph.
void* xla_handler(bool on_gpu, bool capturable);

}  // namespace twinattn
