/* A stand-in for libcuda.so.1 and libcudart.so.13. Device memory is the host's, and it launches nothing.
 *
 * It reports each call to a hook, so that tests see exactly what TVM's CUDA runtime asks of a driver.
 * With no hook it only returns, which leaves the cost of the launch path itself.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;

/* Takes the function's name and its arguments as words, and returns its status. */
extern int (*standin_hook)(const char* name, const word* args);

extern __thread int standin_device; /* the current one */
extern unsigned standin_contexts;   /* a bit for each GPU that has one */

#define REPORT(...) (standin_hook ? standin_hook(__func__, (const word[]){__VA_ARGS__}) : 0)

#ifdef CUDART

int cudaGetDevice(int* device) { return *device = standin_device, 0; }
int cudaSetDevice(int device) { return standin_contexts |= 1u << device, standin_device = device, 0; }
int cudaDeviceSynchronize(void) { return REPORT(standin_device); }
int cudaGetDeviceCount(int* count) { return *count = 1, REPORT((word)count); }
const char* cudaGetErrorName(int error) { return "cudaErrorNotSupported"; }
const char* cudaGetErrorString(int error) { return "the stand-in does not model this call"; }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? 9 : 0; /* compute capability 9.0, unless the hook says otherwise */
  return REPORT((word)value, attribute, device);
}

int cudaMalloc(void** memory, size_t size) {
  *memory = memset(aligned_alloc(256, (size / 256 + 1) * 256), 0xFF, size);
  return REPORT(size);
}

int cudaFree(void* memory) { return free(memory), REPORT(0); }
int cudaMemGetInfo(size_t* unused, size_t* total) { return *unused = *total = (size_t)1 << 36, 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return memcpy(to, from, size), REPORT(size); }
int cudaStreamSynchronize(word stream) { return REPORT(stream); }

/* TVM links against these too. */
#define REFUSED(name) int name(void) { return 801; }
REFUSED(cudaEventCreate) REFUSED(cudaEventDestroy) REFUSED(cudaEventElapsedTime) REFUSED(cudaEventRecord)
REFUSED(cudaEventSynchronize) REFUSED(cudaFreeHost) REFUSED(cudaGetDeviceProperties) REFUSED(cudaGetLastError)
REFUSED(cudaGraphDestroy) REFUSED(cudaGraphExecDestroy) REFUSED(cudaGraphInstantiate) REFUSED(cudaGraphLaunch)
REFUSED(cudaMallocHost) REFUSED(cudaMemcpyPeerAsync) REFUSED(cudaPeekAtLastError)
REFUSED(cudaStreamBeginCapture) REFUSED(cudaStreamCreate) REFUSED(cudaStreamCreateWithFlags)
REFUSED(cudaStreamDestroy) REFUSED(cudaStreamEndCapture) REFUSED(cudaStreamWaitEvent)

#else

int (*standin_hook)(const char* name, const word* args);
__thread int standin_device;
unsigned standin_contexts = 1; /* as if the program had made its first tensor */

int cuCtxGetDevice(int* device) { return *device = standin_device, 0; }
int cuDriverGetVersion(int* version) { return *version = 13020, REPORT((word)version); }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = standin_contexts >> device & 1, 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 97 ? 227 * 1024 : 0; /* the most shared memory of a block on Hopper */
  return REPORT((word)value, attribute, device);
}

int cuMemAllocAsync(void** memory, size_t size, word stream) {
  if (!size || size >> 36) return size ? 2 : 1; /* out of memory, or an invalid value */
  *memory = memset(aligned_alloc(256, (size / 256 + 1) * 256), 0xFF, size);
  return REPORT(size, stream);
}

int cuMemFreeAsync(void* memory, word stream) { return free(memory), REPORT(0, stream); }

int cuModuleLoadData(word* module, word image) { return *module = image, REPORT(image); }
int cuModuleUnload(word module) { return REPORT(module); }

int cuModuleGetFunction(word* function, word module, const char* name) {
  *function = (word)strdup(name);
  return REPORT(*function, module);
}

int cuFuncSetAttribute(word function, int attribute, int value) { return REPORT(function, attribute, value); }

/* As an H100 with seven GPCs of 18 SMs, and one of 6. The first word of a configuration is the cluster's size here. */
int cuOccupancyMaxActiveClusters(int* count, word function, const unsigned* config) {
  return *count = 7 * (18 / config[0]) + 6 / config[0], 0;
}

int cuLaunchKernelEx(word config, word function, word params, word extra) { return REPORT(config, function, params); }

int cuTensorMapEncodeTiled(word map, int type, unsigned rank, word address, word dims, word strides, word box,
                           word steps, int interleave, int swizzle, int promotion, int fill) {
  return REPORT(map, type, rank, address, dims, strides, box, swizzle, steps, interleave, promotion, fill);
}

int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "stand-in", length), 0; }

int cuGetErrorName(int error, const char** name) {
  *name = error == 1     ? "CUDA_ERROR_INVALID_VALUE"
          : error == 209 ? "CUDA_ERROR_NO_BINARY_FOR_GPU"
          : error == 719 ? "CUDA_ERROR_LAUNCH_FAILED"
                         : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

#endif
