// Loading and launching kernels. A launch is checked against the card's limits, and then does nothing.
#include "nullgpu.h"

using namespace nullgpu;

namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_GRID_YZ = 65535;
constexpr int REGISTERS = 32;

// What `kernel<<<...>>>` hands from the caller to the kernel's stub.
struct Configuration {
    dim3 grid;
    dim3 block;
    size_t shared_bytes;
    void* stream;
};

thread_local Configuration pushed;

cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream) {
    bool is_empty = !grid.x || !grid.y || !grid.z;
    bool is_too_large = grid.y > MAX_GRID_YZ || grid.z > MAX_GRID_YZ || block.x * block.y * block.z > MAX_THREADS;
    return is_empty || is_too_large ? fail(cudaErrorInvalidConfiguration) : enqueue(stream);
}

}  // namespace

extern "C" {

// Sees each launch of Triton's. `launches.py` sets it.
void (*nullgpu_on_launch)(CUfunction function, void** parameters, CUstream stream) = nullptr;

void** __cudaRegisterFatBinary(void*) { return new_handle<void**>(); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    pushed = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
    return launch(config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute which, int value) {
    bool is_too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > shared_memory_limit();
    return is_too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = MAX_THREADS;
    attributes->numRegs = REGISTERS;
    attributes->ptxVersion = capability();
    attributes->binaryVersion = capability();
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
    *module = new_handle<CUmodule>();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    *function = new_handle<CUfunction>();
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    switch (which) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = MAX_THREADS; break;
        case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = REGISTERS; break;
        default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
    enqueue(stream);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
    if (nullgpu_on_launch) nullgpu_on_launch(function, parameters, config->hStream);
    enqueue(config->hStream);
    return CUDA_SUCCESS;
}

}  // extern "C"
