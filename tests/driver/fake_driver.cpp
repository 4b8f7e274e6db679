// A stand-in for libcuda.so.1 with two Hopper devices. It runs no kernel: it records what it is asked, and refuses
// a call made in the wrong context. A handle's low byte is the context that made it. A primary context is its device's
// ordinal plus 1, and contexts 3 and 4 are second ones of the two devices. A library and its kernels have no context.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

using Handle = uintptr_t;
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_PTX = 218, INVALID_HANDLE = 400 };
enum { NOT_FOUND = 500, NOT_READY = 600, CAPTURE_UNSUPPORTED = 900, RELAXED = 2 };

struct Allocation { size_t size; int type, managed; Handle context; };
struct Attribute { int id, padding; unsigned value[16]; };
struct Config { unsigned sizes[7]; Handle stream; Attribute* attributes; unsigned count; };

static thread_local Handle current;
static thread_local int capture_mode;
static std::map<uintptr_t, Allocation> allocations;
static std::map<Handle, std::map<int, int>> functions;
static Handle serial, capturing;
static const size_t parameter_sizes[] = {8, 4, 4, 128};  // every kernel is (pointer, int, float, tensor map)

#define IN_CONTEXT if (!current) return INVALID_CONTEXT
#define OWNED(handle) IN_CONTEXT; if ((handle) > 2 && ((handle) & 255) != current) return INVALID_HANDLE
#define UNSAFE_IN_CAPTURE if (capturing && capture_mode != RELAXED) return CAPTURE_UNSUPPORTED

extern "C" {
int live, busy, replays;
uint64_t last_wait[2], last_synchronized[2];  // the second is a stream and its context
uint64_t last_context;  // of a launch
uint64_t last_launch[11];  // grid, block, shared bytes, stream, cluster
unsigned char last_arguments[144];

static int make(Handle* out) { IN_CONTEXT; ++live; *out = ++serial << 8 | current; return OK; }
static int destroy(Handle handle) { OWNED(handle); --live; return OK; }
static int touch(Handle handle) { OWNED(handle); return OK; }

int cuGetProcAddress_v2(const char* name, void** out, int, uint64_t, int*) {
  Dl_info self;
  dladdr(&live, &self);
  *out = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  return OK;
}
int cuInit(unsigned) { return getenv("FAKE_INIT_RESULT") ? atoi(getenv("FAKE_INIT_RESULT")) : OK; }
int cuDriverGetVersion(int* out) { *out = getenv("FAKE_VERSION") ? atoi(getenv("FAKE_VERSION")) : 13000; return OK; }
int cuGetErrorString(int, const char** out) { *out = "the driver's words"; return OK; }

int cuDeviceGetCount(int* out) { *out = getenv("FAKE_DEVICES") ? atoi(getenv("FAKE_DEVICES")) : 2; return OK; }
int cuDeviceGet(int* out, int ordinal) { *out = ordinal; return OK; }
int cuDeviceGetName(char* out, int size, int device) { snprintf(out, size, "Fake %d", device); return OK; }
int cuDeviceTotalMem(size_t* out, int) { *out = 80ull << 30; return OK; }
int cuDeviceGetAttribute(int* out, int attribute, int) {
  const int major = getenv("FAKE_MAJOR") ? atoi(getenv("FAKE_MAJOR")) : 9;
  *out = std::map<int, int>{{10, 32}, {16, 132}, {38, 50 << 20}, {75, major}, {97, 232448}}[attribute];
  return OK;
}
int cuDevicePrimaryCtxRetain(Handle* out, int device) { *out = device + 1; return OK; }
int cuCtxGetCurrent(Handle* out) { *out = current; return OK; }
int cuCtxSetCurrent(Handle context) { current = context; return OK; }
int cuCtxGetDevice(int* out) { IN_CONTEXT; *out = (current - 1) % 2; return OK; }
int cuCtxSynchronize() { return touch(0); }

static int allocate(void** out, size_t size, int type, int managed) {
  IN_CONTEXT; UNSAFE_IN_CAPTURE;
  if (size >> 36) return OUT_OF_MEMORY;
  *out = aligned_alloc(256, (size + 255) & ~size_t(255));
  allocations[uintptr_t(*out)] = {size, type, managed, current};
  ++live;
  return OK;
}
int cuMemAlloc(void** out, size_t size) { return allocate(out, size, 2, 0); }
int cuMemHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, 1, 0); }
int cuMemAllocManaged(void** out, size_t size, unsigned) { return allocate(out, size, 2, 1); }
int cuMemFree(void* at) { IN_CONTEXT; UNSAFE_IN_CAPTURE; live -= allocations.erase(uintptr_t(at)); free(at); return OK; }
int cuMemFreeHost(void* at) { return cuMemFree(at); }
int cuMemGetInfo(size_t* left, size_t* total) { *left = 70ull << 30; *total = 80ull << 30; return touch(0); }
int cuMemcpyAsync(void* to, void* from, size_t size, Handle stream) { memmove(to, from, size); return touch(stream); }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, Handle stream) { memset(to, byte, size); return touch(stream); }
int cuPointerGetAttributes(unsigned count, int* attributes, void** out, uintptr_t address) {
  Allocation found{};
  for (auto& [start, allocation] : allocations) if (address - start < allocation.size) found = allocation;
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == 1) *static_cast<Handle*>(out[i]) = found.context;
    else if (attributes[i] == 2) *static_cast<int*>(out[i]) = found.type;
    else if (attributes[i] == 8) *static_cast<bool*>(out[i]) = found.managed;
    else if (attributes[i] == 9) *static_cast<int*>(out[i]) = found.type ? int(found.context - 1) % 2 : -2;
    else return INVALID_VALUE;
  }
  return OK;
}

int cuStreamCreateWithPriority(Handle* out, unsigned, int) { return make(out); }
int cuStreamDestroy(Handle stream) { return destroy(stream); }
int cuStreamGetCtx(Handle stream, Handle* out) { IN_CONTEXT; *out = stream > 2 ? stream & 255 : current; return OK; }
int cuStreamSynchronize(Handle stream) {
  last_synchronized[0] = stream, last_synchronized[1] = current;
  return capturing && stream == capturing ? CAPTURE_UNSUPPORTED : touch(stream);
}
int cuStreamQuery(Handle stream) { return busy ? NOT_READY : touch(stream); }
int cuStreamWaitEvent(Handle stream, Handle event, unsigned) { last_wait[0] = stream; last_wait[1] = event; return touch(stream); }
int cuEventCreate(Handle* out, unsigned) { return make(out); }
int cuEventDestroy(Handle event) { return destroy(event); }
int cuEventRecord(Handle event, Handle stream) { OWNED(event); return touch(stream); }
int cuEventQuery(Handle event) { return cuStreamQuery(event); }
int cuEventSynchronize(Handle event) { return touch(event); }
int cuEventElapsedTime(float* out, Handle, Handle end) { *out = 250; return touch(end); }

int cuThreadExchangeStreamCaptureMode(int* mode) { std::swap(*mode, capture_mode); return OK; }
int cuStreamBeginCapture(Handle stream, int) { OWNED(stream); capturing = stream; return OK; }
int cuStreamEndCapture(Handle, Handle* graph) { capturing = 0; return make(graph); }
int cuStreamGetCaptureInfo(Handle stream, int* status, uint64_t* id, void*, void*, void*, void*) {
  *status = stream == capturing;
  *id = stream;
  return touch(stream);
}
int cuGraphInstantiate(Handle* out, Handle, uint64_t) { return make(out); }
int cuGraphInstantiateWithFlags(Handle* out, Handle, uint64_t) { return make(out); }
int cuGraphDestroy(Handle graph) { return destroy(graph); }
int cuGraphExecDestroy(Handle graph) { return destroy(graph); }
int cuGraphLaunch(Handle graph, Handle stream) { OWNED(graph); ++replays; return touch(stream); }

int cuLibraryLoadData(Handle* out, const char* image, int*, void** values, unsigned, int*, void**, unsigned) {
  UNSAFE_IN_CAPTURE;
  const bool valid = image[0] == 0x7f || strstr(image, ".version");
  if (!valid) snprintf(static_cast<char*>(values[0]), size_t(values[1]), "line 1: not PTX");
  ++live;
  *out = ++serial << 8 | valid;
  return OK;
}
int cuLibraryGetModule(Handle* out, Handle library) { IN_CONTEXT; *out = library; return library & 1 ? OK : INVALID_PTX; }
int cuLibraryUnload(Handle) { --live; return OK; }
int cuLibraryGetKernel(Handle* out, Handle, const char* name) {
  if (!strcmp(name, "absent")) return NOT_FOUND;
  *out = ++serial << 8;
  functions[*out] = {{0, 512}, {1, 1024}, {4, 40}, {5, 90}, {6, 90}, {8, 47 << 10}, {9, -1}};
  return OK;
}
int cuLibraryGetKernelCount(unsigned* out, Handle) { *out = 1; return OK; }
int cuLibraryEnumerateKernels(Handle* out, unsigned, Handle library) { *out = library; return OK; }
int cuKernelGetFunction(Handle* out, Handle kernel) { IN_CONTEXT; UNSAFE_IN_CAPTURE; *out = kernel; return OK; }
int cuKernelGetName(const char** out, Handle) { *out = "kernel"; return OK; }
int cuKernelGetAttribute(int* out, int attribute, Handle kernel, int) { *out = functions[kernel][attribute]; return OK; }
int cuKernelSetAttribute(int attribute, int value, Handle kernel, int) { functions[kernel][attribute] = value; return OK; }
int cuKernelGetParamInfo(Handle, size_t index, size_t*, size_t* size) {
  if (index >= 4) return INVALID_VALUE;
  *size = parameter_sizes[index];
  return OK;
}

static int record(const Config* config, Handle function) {
  OWNED(config->stream);
  last_context = current;
  if (int(config->sizes[6]) > functions[function][8]) return INVALID_VALUE;
  for (int i = 0; i < 7; ++i) last_launch[i] = config->sizes[i];
  last_launch[7] = config->stream;
  for (int i = 0; i < 3; ++i) last_launch[8 + i] = config->count && config->attributes->id == 4 ? config->attributes->value[i] : 0;
  return OK;
}
int cuLaunchKernelEx(const Config* config, Handle function, void** arguments, void**) {
  for (size_t i = 0, at = 0; i < 4; at += parameter_sizes[i++]) memcpy(last_arguments + at, arguments[i], parameter_sizes[i]);
  return record(config, function);
}
int cuOccupancyMaxActiveClusters(int* out, Handle function, const Config* config) { *out = 66; return record(config, function); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, Handle, int threads, size_t) { *out = 2048 / threads; return touch(0); }

// The "map" is the call's own arguments, so that a test can read them back.
struct Map { uint64_t address, strides[4]; uint32_t sizes[5]; int16_t box[5], lower[3], upper[3]; uint8_t steps[5], choices[8]; };
static int encode(Map* out, int type, unsigned rank, uint64_t address, const uint64_t* sizes, const uint64_t* strides,
                  const unsigned* steps, int interleave, int swizzle, int l2, int fill, int mode) {
  IN_CONTEXT;
  if (uintptr_t(out) % 64 || address % 16) return INVALID_VALUE;
  *out = {address, {}, {}, {}, {}, {}, {}, {}};
  for (unsigned i = 0; i < rank; ++i) out->sizes[i] = sizes[i], out->steps[i] = steps[i];
  for (unsigned i = 0; i + 1 < rank; ++i) out->strides[i] = strides[i];
  const int choices[] = {type, int(rank), interleave, swizzle, l2, fill, mode, int(current)};
  for (int i = 0; i < 8; ++i) out->choices[i] = choices[i];
  return OK;
}
#define ARRAY Map* out, int type, unsigned rank, uint64_t address, const uint64_t* sizes, const uint64_t* strides
#define ENCODE(mode) if (int code = encode(out, type, rank, address, sizes, strides, steps, interleave, swizzle, l2, fill, mode)) return code
int cuTensorMapEncodeTiled(ARRAY, const unsigned* box, const unsigned* steps, int interleave, int swizzle, int l2, int fill) {
  ENCODE(0);
  for (unsigned i = 0; i < rank; ++i) out->box[i] = box[i];
  return OK;
}
int cuTensorMapEncodeIm2col(ARRAY, const int* lower, const int* upper, unsigned channels, unsigned pixels,
                            const unsigned* steps, int interleave, int swizzle, int l2, int fill) {
  ENCODE(0);
  for (unsigned i = 0; i + 2 < rank; ++i) out->lower[i] = lower[i], out->upper[i] = upper[i];
  out->box[0] = channels, out->box[1] = pixels;
  return OK;
}
int cuTensorMapEncodeIm2colWide(ARRAY, int lower, int upper, unsigned channels, unsigned pixels, const unsigned* steps,
                                int interleave, int mode, int swizzle, int l2, int fill) {
  ENCODE(mode);
  out->lower[0] = lower, out->upper[0] = upper, out->box[0] = channels, out->box[1] = pixels;
  return OK;
}
}
