// The cards, their properties and their contexts. NULLGPU_COUNT and NULLGPU_CC say how many there are, and which.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "nullgpu.h"

using namespace nullgpu;

namespace {

constexpr size_t MEMORY = size_t{80} << 30;

int device_count() {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 0 : setting("NULLGPU_COUNT", 1);
}

int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
        case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory_limit();
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory_limit() + 1024;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 1000000;
        case cudaDevAttrGlobalMemoryBusWidth: return 4096;
        default: return 0;
    }
}

// A context is its device's index plus one, since null means none.
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(std::intptr_t{device} + 1); }

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int nullgpu::capability() { return setting("NULLGPU_CC", 90); }

int nullgpu::shared_memory_limit() {
    switch (capability()) {
        case 75: return 65536;
        case 80: return 166912;
        case 90:
        case 100: return 232448;
        default: return 101376;
    }
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* count) {
    *count = device_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device >= device_count()) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
    *card = {};
    std::snprintf(card->name, sizeof card->name, "Null GPU sm_%d", capability());
    card->major = attribute(cudaDevAttrComputeCapabilityMajor);
    card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    card->warpSize = attribute(cudaDevAttrWarpSize);
    card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
    card->maxGridSize[1] = attribute(cudaDevAttrMaxGridDimY);
    card->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimZ);
    card->maxThreadsDim[0] = 1024;
    card->maxThreadsDim[1] = 1024;
    card->maxThreadsDim[2] = 64;
    card->totalGlobalMem = MEMORY;
    card->l2CacheSize = 50 << 20;
    card->unifiedAddressing = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = MEMORY;
    *total = MEMORY;
    return cudaSuccess;
}

// torch asks for many functions of the driver at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
    static void* self = dlopen("libcuda.so.1", RTLD_LAZY);
    void* found = dlsym(self, name);
    *function = found ? found : reinterpret_cast<void*>(not_supported);
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "an error on the null GPU";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    *count = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

// The driver numbers attributes as the runtime does.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = context_of(current_device);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) current_device = reinterpret_cast<std::intptr_t>(context) - 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
    *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = 1;
    return CUDA_SUCCESS;
}

}  // extern "C"
