// Streams, events and graphs. All work is done at once, so only CUDA's rules for a capture are left to keep.
#include <cstdio>
#include <set>
#include <utility>

#include "nullgpu.h"

using namespace nullgpu;

namespace {

struct Capture {
    std::set<cudaStream_t> streams;  // empty between captures
    std::set<cudaEvent_t> events;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    unsigned long long id = 0;
    cudaGraph_t graph = nullptr;
    bool is_spoilt = false;
};

Capture& capture = *new Capture;  // never destroyed, as torch calls in until the process ends
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_capturing(cudaStream_t stream) {
    Lock lock(mutex);
    return capture.streams.count(stream);
}

}  // namespace

extern "C" {
long nullgpu_waits = 0;       // times that the host waited for a device
long nullgpu_uncaptured = 0;  // work that went to another stream during a capture, and that a replay would lack
long nullgpu_graph_launches = 0;
}

bool nullgpu::capture_forbids_waiting() {
    Lock lock(mutex);
    bool is_relaxed = capture.mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed;
    return !capture.streams.empty() && !is_relaxed;
}

cudaError_t nullgpu::spoil_capture(cudaError_t error, const char* offence) {
    Lock lock(mutex);
    capture.is_spoilt = true;
    std::fprintf(stderr, "nullgpu: %s during a graph capture\n", offence);
    return fail(error);
}

cudaError_t nullgpu::enqueue(cudaStream_t stream) {
    Lock lock(mutex);
    if (!capture.streams.empty() && !is_capturing(stream)) ++nullgpu_uncaptured;
    return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    *stream = new_handle<cudaStream_t>();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock(mutex);
    ++nullgpu_waits;
    if (!is_capturing(stream) && !capture_forbids_waiting()) return cudaSuccess;
    return spoil_capture(cudaErrorStreamCaptureUnsupported, "a wait for a stream");
}

cudaError_t cudaDeviceSynchronize() {
    Lock lock(mutex);
    ++nullgpu_waits;
    if (capture.streams.empty()) return cudaSuccess;
    return spoil_capture(cudaErrorStreamCaptureUnsupported, "a wait for the device");
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    *event = new_handle<cudaEvent_t>();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock(mutex);
    if (is_capturing(stream)) {
        capture.events.insert(event);
    } else {
        capture.events.erase(event);
    }
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t) {
    if (!capture_forbids_waiting()) return cudaSuccess;
    return spoil_capture(cudaErrorStreamCaptureUnsupported, "a query of an event");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 10;
    return cudaSuccess;
}

// A stream that waits for captured work joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Lock lock(mutex);
    if (capture.events.count(event)) {
        if (!stream) return spoil_capture(cudaErrorStreamCaptureImplicit, "a wait by the default stream");
        capture.streams.insert(stream);
    } else if (is_capturing(stream)) {
        return spoil_capture(cudaErrorStreamCaptureIsolation, "a wait for uncaptured work");
    }
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(thread_mode, *mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Lock lock(mutex);
    capture.streams.insert(stream);
    capture.mode = mode;
    capture.id += 1;
    capture.graph = new_handle<cudaGraph_t>();
    capture.is_spoilt = false;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    Lock lock(mutex);
    capture.streams.clear();
    capture.events.clear();
    *graph = capture.is_spoilt ? nullptr : capture.graph;
    return capture.is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    Lock lock(mutex);
    auto while_capturing = capture.is_spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    *status = is_capturing(stream) ? while_capturing : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
    Lock lock(mutex);
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
    *count = 1;  // torch warns of an empty graph
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
    *executable = new_handle<cudaGraphExec_t>();
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
    Lock lock(mutex);
    ++nullgpu_graph_launches;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
