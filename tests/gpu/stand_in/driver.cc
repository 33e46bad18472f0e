// The part of libcudart and libcuda that TVM uses, on the CPU and as strict as CUDA's manual allows:
//  - work runs only when something waits for its stream;
//  - device pointers are not valid on the host, and new memory holds rubbish;
//  - a capture fails on every call that the manual forbids during one.
// A module's image is the path of a library built from CUDA source and kernels.h.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "launch.h"

namespace {

enum { kOk = 0, kOutOfMemory = 2, kBadImage = 200, kUnsupported = 900, kInvalidated = 901,
       kImplicit = 906 };
enum { kGlobal = 0, kRelaxed = 2 };
enum { kToDevice = 1, kToHost = 2 };

using Graph = std::vector<Work>;

struct Stream {
  bool is_blocking = false;
  std::deque<Work> queue;
  size_t done = 0;
  Graph* capture = nullptr;
  int mode = kGlobal;
  bool is_spoilt = false;
  std::thread::id capturer;

  size_t End() const { return done + queue.size(); }
  void RunTo(size_t end) {
    while (done < end) {
      Work work = std::move(queue.front());
      queue.pop_front();
      ++done;
      work();
    }
  }
};

struct Event {
  Stream* stream;
  size_t end;
};

struct Device {
  std::recursive_mutex mutex;
  Stream default_stream;
  std::set<Stream*> streams{&default_stream};
  std::map<void*, size_t> blocks;
  size_t used = 0, capacity = SIZE_MAX;
  int replays = 0, graphs = 0;
  uint32_t image_magic = 0;
  void (*on_capture)() = nullptr;
}& device = *new Device;  // Never destroyed: TVM frees memory as the process exits.

#define LOCK std::lock_guard<std::recursive_mutex> lock(device.mutex)

// Spoils the captures that `conflicts` picks, and gives `error` if there are any.
int Forbid(int error, const std::function<bool(const Stream&)>& conflicts) {
  int status = kOk;
  for (Stream* each : device.streams) {
    if (each->capture && conflicts(*each)) each->is_spoilt = true, status = error;
  }
  return status;
}

int ForbidUnsafeCall() {
  return Forbid(kUnsupported, [](const Stream& each) {
    bool is_ours = each.capturer == std::this_thread::get_id();
    return is_ours ? each.mode != kRelaxed : each.mode == kGlobal;
  });
}

int Resolve(Stream*& stream) {
  if (stream) return kOk;
  stream = &device.default_stream;
  return Forbid(kImplicit, [](const Stream& each) { return each.is_blocking; });
}

int Enqueue(Stream* stream, Work work) {
  LOCK;
  if (int status = Resolve(stream)) return status;
  if (!stream->capture) stream->queue.push_back(std::move(work));
  else if (stream->is_spoilt) return kInvalidated;
  else stream->capture->push_back(std::move(work));
  return kOk;
}

void RunEverything() {
  for (Stream* each : device.streams) each->RunTo(each->End());
}

}  // namespace

extern "C" {

// For the tests.
void standInLeaveFree(size_t bytes) { device.capacity = bytes ? device.used + bytes : SIZE_MAX; }
void standInOnNextCapture(void (*call)()) { device.on_capture = call; }
int standInReplays() { return device.replays; }
int standInGraphs() { return device.graphs; }
uint32_t standInImageMagic() { return device.image_magic; }

int cudaMalloc(void** pointer, size_t size) {
  LOCK;
  if (int status = ForbidUnsafeCall()) return status;
  if (size > device.capacity - device.used) return kOutOfMemory;
  *pointer = OtherSide(memset(aligned_alloc(256, size / 256 * 256 + 256), 0xAB, size));
  device.used += device.blocks[*pointer] = size;
  return kOk;
}

int cudaFree(void* pointer) {
  LOCK;
  if (int status = ForbidUnsafeCall()) return status;
  RunEverything();
  device.used -= device.blocks.at(pointer);
  device.blocks.erase(pointer);
  free(OtherSide(pointer));
  return kOk;
}

int cudaStreamSynchronize(Stream* stream) {
  LOCK;
  if (int status = Resolve(stream)) return status;
  if (stream->capture) return stream->is_spoilt = true, kUnsupported;
  stream->RunTo(stream->End());
  return kOk;
}

int cudaDeviceSynchronize() {
  LOCK;
  RunEverything();
  return Forbid(kUnsupported, [](const Stream&) { return true; });
}

int cudaMemcpyAsync(void* to, void* from, size_t size, int kind, Stream* stream) {
  if (kind == kToDevice) {
    std::string staged(static_cast<char*>(from), size);
    return Enqueue(stream, [=] { memcpy(OtherSide(to), staged.data(), size); });
  }
  void* target = kind == kToHost ? to : OtherSide(to);
  int status = Enqueue(stream, [=] { memcpy(target, OtherSide(from), size); });
  return status || kind != kToHost ? status : cudaStreamSynchronize(stream);
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned is_non_blocking) {
  LOCK;
  device.streams.insert(*stream = new Stream);
  (*stream)->is_blocking = !is_non_blocking;
  return kOk;
}
int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamDestroy(Stream*) { return kOk; }  // Its work may still be waited for.

int cudaEventCreate(Event** event) { return *event = new Event, kOk; }
int cudaEventDestroy(Event* event) { return delete event, kOk; }
int cudaEventRecord(Event* event, Stream* stream) {
  LOCK;
  int status = Resolve(stream);
  *event = {stream, stream->End()};
  return status;
}
int cudaEventSynchronize(Event* event) {
  LOCK;
  return event->stream->RunTo(event->end), kOk;
}
int cudaEventElapsedTime(float* milliseconds, Event*, Event*) { return *milliseconds = 1, kOk; }
int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return Enqueue(stream, [recorded = *event] { recorded.stream->RunTo(recorded.end); });
}

int cudaStreamBeginCapture(Stream* stream, int mode) {
  void (*call)() = nullptr;
  {
    LOCK;
    stream->capture = new Graph;
    stream->mode = mode;
    stream->capturer = std::this_thread::get_id();
    std::swap(call, device.on_capture);
  }
  if (call) call();
  return kOk;
}
int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  LOCK;
  *graph = stream->is_spoilt ? nullptr : stream->capture;
  stream->capture = nullptr;
  return *graph ? kOk : kInvalidated;
}
int cudaGraphInstantiate(Graph** instance, Graph* graph, unsigned long long) {
  LOCK;
  return graph ? (*instance = new Graph(*graph), ++device.graphs, kOk) : kInvalidated;
}
int cudaGraphLaunch(Graph* instance, Stream* stream) {
  LOCK;
  ++device.replays;
  return Enqueue(stream, [graph = *instance] { for (const Work& work : graph) work(); });
}
int cudaGraphDestroy(Graph* graph) { return delete graph, kOk; }
int cudaGraphExecDestroy(Graph* instance) {
  LOCK;
  return delete instance, --device.graphs, kOk;
}

int cuModuleLoadData(void** module, const char* image) {
  memcpy(&device.image_magic, image, sizeof device.image_magic);
  return image[0] == '/' && (*module = dlopen(image, RTLD_NOW)) ? kOk : kBadImage;
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, (std::string("bind_") + name).c_str())) ? kOk : kBadImage;
}
struct LaunchConfig {
  Extents blocks, threads;
  unsigned shared_bytes;
  Stream* stream;
};
int cuLaunchKernelEx(const LaunchConfig* config, Binder* bind, void** arguments, void**) {
  return Enqueue(config->stream, bind(config->blocks, config->threads, arguments));
}

const char* cudaGetErrorName(int error) {
  return error == kOutOfMemory  ? "cudaErrorMemoryAllocation"
         : error == kBadImage   ? "cudaErrorInvalidKernelImage"
         : error == kImplicit   ? "cudaErrorStreamCaptureImplicit"
         : error == kInvalidated ? "cudaErrorStreamCaptureInvalidated"
                                 : "cudaErrorStreamCaptureUnsupported";
}
const char* cudaGetErrorString(int error) { return cudaGetErrorName(error); }
int cuGetErrorName(int error, const char** name) { return *name = cudaGetErrorName(error), kOk; }
int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  static const std::map<int, int> known = {{1, 1024}, {8, 48 << 10}, {10, 32}, {75, 9}};
  return *value = known.count(attribute) ? known.at(attribute) : 0, kOk;
}
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "stand-in"), kOk; }
int cudaGetDeviceCount(int* count) { return *count = 1, kOk; }
int cudaGetDevice(int* index) { return *index = 0, kOk; }
int cudaSetDevice(int) { return kOk; }
int cudaMemGetInfo(size_t* free, size_t* total) {
  LOCK;
  return *free = (*total = device.capacity) - device.used, kOk;
}
int cudaGetLastError() { return kOk; }
int cudaPeekAtLastError() { return kOk; }
int cuModuleUnload(void*) { return kOk; }

#define UNUSED(name) int name() { abort(); }
UNUSED(cuFuncSetAttribute) UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaFreeHost)
UNUSED(cudaGetDeviceProperties) UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync)
}
