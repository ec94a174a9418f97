/* A stand-in for libcuda.so.1 and libcudart.so.13 that launches nothing.
 *
 * It reports each call to a hook, so that tests see exactly what TVM's CUDA runtime asks of a driver.
 * With no hook it only returns, which leaves the cost of the launch path itself.
 */
#include <stdint.h>
#include <string.h>

#ifdef CUDART

static __thread int current_device;

int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
const char* cudaGetErrorName(int error) { return "cudaErrorNotSupported"; }
const char* cudaGetErrorString(int error) { return "the stand-in does not model this call"; }

/* TVM links against these too. A launch must need none of them, or a CUDA graph could not capture it. */
#define REFUSED(name) int name(void) { return 801; }
REFUSED(cudaDeviceGetAttribute) REFUSED(cudaEventCreate) REFUSED(cudaEventDestroy)
REFUSED(cudaEventElapsedTime) REFUSED(cudaEventRecord) REFUSED(cudaEventSynchronize) REFUSED(cudaFree)
REFUSED(cudaFreeHost) REFUSED(cudaGetDeviceProperties) REFUSED(cudaGetLastError) REFUSED(cudaGraphDestroy)
REFUSED(cudaGraphExecDestroy) REFUSED(cudaGraphInstantiate) REFUSED(cudaGraphLaunch) REFUSED(cudaMalloc)
REFUSED(cudaMallocHost) REFUSED(cudaMemGetInfo) REFUSED(cudaMemcpyAsync) REFUSED(cudaMemcpyPeerAsync)
REFUSED(cudaPeekAtLastError) REFUSED(cudaStreamBeginCapture) REFUSED(cudaStreamCreate)
REFUSED(cudaStreamCreateWithFlags) REFUSED(cudaStreamDestroy) REFUSED(cudaStreamEndCapture)
REFUSED(cudaStreamSynchronize) REFUSED(cudaStreamWaitEvent)

#else

/* Takes the function's name and its arguments as words, and returns its CUresult. */
int (*standin_hook)(const char* name, const uintptr_t* args);

#define REPORT(...) (standin_hook ? standin_hook(__func__, (const uintptr_t[]){__VA_ARGS__}) : 0)
typedef uintptr_t word;

int cuModuleLoadData(word* module, word image) { return *module = image, REPORT(image); }
int cuModuleUnload(word module) { return 0; }

int cuModuleGetFunction(word* function, word module, const char* name) {
  *function = (word)strdup(name);
  return REPORT(*function, module);
}

int cuFuncSetAttribute(word function, int attribute, int value) { return REPORT(function, attribute, value); }
int cuLaunchKernelEx(word config, word function, word params, word extra) { return REPORT(config, function, params); }

int cuTensorMapEncodeTiled(word map, int type, unsigned rank, word address, word dims, word strides, word box,
                           word steps, int interleave, int swizzle, int promotion, int fill) {
  return REPORT(map, type, rank, address, dims, strides, box, swizzle);
}

int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "stand-in", length), 0; }

int cuGetErrorName(int error, const char** name) {
  *name = error == 209 ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

#endif
