// What the parts of the mock share. Each part defines functions of CUDA under their own names.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>

namespace nullgpu {

using Lock = std::lock_guard<std::recursive_mutex>;

inline std::recursive_mutex mutex;  // autograd runs a thread for each device
inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t fail(cudaError_t error) {
    last_error = error;
    return error;
}

inline int setting(const char* name, int otherwise) {
    const char* value = std::getenv(name);
    return value ? std::atoi(value) : otherwise;
}

// A value that no other handle has. Nothing lies behind it.
template <class Handle>
Handle new_handle() {
    static std::atomic<std::uintptr_t> last{0x1000};
    return reinterpret_cast<Handle>(last += 16);
}

int capability();  // 90 for sm_90
int shared_memory_limit();

// Whether a graph capture forbids this thread the calls that wait or allocate.
bool capture_forbids_waiting();
cudaError_t spoil_capture(cudaError_t error, const char* offence);
cudaError_t enqueue(cudaStream_t stream);

}  // namespace nullgpu
