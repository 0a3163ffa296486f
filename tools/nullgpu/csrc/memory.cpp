// Device memory is host memory. Copies really copy, so a tensor that goes to a device and back keeps its values.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "nullgpu.h"

using namespace nullgpu;

namespace {

constexpr int HOST = -1;

struct Region {
    size_t size;
    int device;
};

// Never destroyed: torch frees memory after the destructors of statics have run.
auto& regions = *new std::map<const char*, Region>;

const Region* region_of(const void* pointer) {
    Lock lock(mutex);
    const auto* address = static_cast<const char*>(pointer);
    auto next = regions.upper_bound(address);
    if (next == regions.begin()) return nullptr;
    const auto& [start, region] = *std::prev(next);
    return address < start + region.size ? &region : nullptr;
}

// Pages that nobody touches take no memory, so a step of any size fits.
cudaError_t allocate(void** pointer, size_t size, int device) {
    if (capture_forbids_waiting()) return spoil_capture(cudaErrorStreamCaptureUnsupported, "an allocation");
    size = std::max<size_t>(size, 1);
    *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    Lock lock(mutex);
    regions[static_cast<char*>(*pointer)] = {size, device};
    return cudaSuccess;
}

}  // namespace

extern "C" {

// A kernel's result is whatever its memory last held. With this set, the host reads zeros in its place.
bool nullgpu_reads_zeros = false;

static void copy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    if (nullgpu_reads_zeros && kind == cudaMemcpyDeviceToHost) {
        std::memset(to, 0, size);
    } else {
        std::memmove(to, from, size);
    }
}

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current_device); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, HOST); }

cudaError_t cudaFree(void* pointer) {
    Lock lock(mutex);
    if (auto freed = regions.extract(static_cast<char*>(pointer))) munmap(pointer, freed.mapped().size);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    if (capture_forbids_waiting()) return spoil_capture(cudaErrorStreamCaptureImplicit, "a blocking copy");
    copy(to, from, size, kind);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    copy(to, from, size, kind);
    return enqueue(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
    std::memset(to, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    constexpr size_t WORTH_FILLING = 1 << 22;  // the host reads back flags and counts, and no activations
    if (size < WORTH_FILLING) std::memset(to, value, size);
    return enqueue(stream);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {};
    attributes->devicePointer = const_cast<void*>(pointer);
    attributes->hostPointer = const_cast<void*>(pointer);
    if (const Region* region = region_of(pointer)) {
        attributes->type = region->device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = std::max(region->device, 0);
    }
    return cudaSuccess;
}

// Triton's launcher asks this of each tensor, and so refuses one on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
    if (!region_of(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr*>(value) = pointer;
    return CUDA_SUCCESS;
}

}  // extern "C"
