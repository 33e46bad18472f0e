// What the stand-in driver and its kernels share.
#include <cstdint>
#include <functional>

struct Extents {
  unsigned x, y, z;
};
using Work = std::function<void()>;
// Copies a kernel's arguments, and gives its launch.
using Binder = Work(Extents blocks, Extents threads, void** arguments);

// Between a device pointer, which crashes the host, and the memory that it stands for.
template <class T>
T* OtherSide(T* pointer) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) ^ uintptr_t{1} << 62);
}
