// cuBLAS, cuDNN and NCCL, as far as torch calls them. Zero means success in each.
// Their headers are left out, so a function need only name the arguments that it writes to.
#include <cstdint>
#include <cstring>

#define DOES_NOTHING(name) \
    int name() { return 0; }

#define CREATES_A_HANDLE(name)  \
    int name(void** handle) {   \
        *handle = &any_object;  \
        return 0;               \
    }

static char any_object;

extern "C" {

DOES_NOTHING(cuOccupancyMaxActiveClusters)
DOES_NOTHING(cuTensorMapEncodeIm2col)
DOES_NOTHING(cuTensorMapEncodeTiled)

CREATES_A_HANDLE(cublasCreate_v2)
CREATES_A_HANDLE(cublasLtCreate)
CREATES_A_HANDLE(cublasLtMatmulDescCreate)
CREATES_A_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_A_HANDLE(cublasLtMatrixLayoutCreate)
DOES_NOTHING(cublasDdot_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasDgemmStridedBatched)
DOES_NOTHING(cublasDgemm_v2)
DOES_NOTHING(cublasDgemv_v2)
DOES_NOTHING(cublasDotEx)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasLtMatmul)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
DOES_NOTHING(cublasSdot_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSgemmEx)
DOES_NOTHING(cublasSgemmStridedBatched)
DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasSgemv_v2)

int cublasGetMathMode(void*, int* mode) {
    *mode = 0;
    return 0;
}

int cublasGetPointerMode_v2(void*, int* mode) {
    *mode = 0;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    *found = 1;
    return 0;
}

CREATES_A_HANDLE(cudnnCreate)
DOES_NOTHING(cudnnBackendDestroyDescriptor)
DOES_NOTHING(cudnnBackendExecute)
DOES_NOTHING(cudnnBackendFinalize)
DOES_NOTHING(cudnnBackendSetAttribute)
DOES_NOTHING(cudnnDestroy)
DOES_NOTHING(cudnnGetStream)
DOES_NOTHING(cudnnSetStream)

int cudnnBackendCreateDescriptor(int, void** descriptor) {
    *descriptor = &any_object;
    return 0;
}

// Every graph has one engine, which needs no memory and has neither notes nor knobs.
int cudnnBackendGetAttribute(void*, int name, int type, int64_t room, int64_t* count, void* values) {
    constexpr int ENGINEHEUR_RESULTS = 202;
    constexpr int TYPE_INT64 = 3;
    constexpr int TYPE_INT32 = 23;
    if (count) *count = name == ENGINEHEUR_RESULTS;
    if (type == TYPE_INT64 && values) std::memset(values, 0, room * sizeof(int64_t));
    if (type == TYPE_INT32 && values) std::memset(values, 0, room * sizeof(int32_t));
    return 0;
}

DOES_NOTHING(ncclBcast)
DOES_NOTHING(ncclCommDestroy)
DOES_NOTHING(ncclCommInitAll)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclReduce)

}  // extern "C"
