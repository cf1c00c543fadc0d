// The few cuFFT functions in use, found at run time. The library thus builds with a toolkit that has no
// cuFFT, and runs on the copy that torch has loaded. A test holds these declarations to cufft.h.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace cufft {

constexpr int kRealToComplex = 0x2a, kComplexToReal = 0x2c, kAllocationFailed = 2;

struct Api {
  int (*Create)(int* handle);
  int (*Destroy)(int handle);
  int (*SetAutoAllocation)(int handle, int allocate);
  int (*MakePlanMany64)(int handle, int rank, long long* size, long long* in_embed, long long in_stride,
                        long long in_distance, long long* out_embed, long long out_stride,
                        long long out_distance, int type, long long batch, size_t* work_bytes);
  int (*SetStream)(int handle, void* stream);
  int (*SetWorkArea)(int handle, void* work);
  int (*ExecR2C)(int handle, void* in, void* out);
  int (*ExecC2R)(int handle, void* in, void* out);
};

inline Api api;

inline void load(const char* path) {
  void* library = dlopen(path, RTLD_LAZY);
  if (!library) throw std::runtime_error(dlerror());
  const auto find = [&](auto& function, const char* name) {
    void* address = dlsym(library, name);
    if (!address) throw std::runtime_error(std::string(path) + " has no " + name);
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  find(api.Create, "cufftCreate");
  find(api.Destroy, "cufftDestroy");
  find(api.SetAutoAllocation, "cufftSetAutoAllocation");
  find(api.MakePlanMany64, "cufftMakePlanMany64");
  find(api.SetStream, "cufftSetStream");
  find(api.SetWorkArea, "cufftSetWorkArea");
  find(api.ExecR2C, "cufftExecR2C");
  find(api.ExecC2R, "cufftExecC2R");
}

inline void check(int status) {
  if (status == kAllocationFailed) throw std::runtime_error("cuFFT: out of memory");
  if (status != 0) throw std::runtime_error("cuFFT: error " + std::to_string(status));
}

// A batched 3-D transform of contiguous volumes. It works in memory that the caller lends it.
class Transform {
 public:
  Transform(const int64_t (&size)[3], int64_t batch, int type) : Transform(type) {
    long long n[] = {size[0], size[1], size[2]};
    check(api.SetAutoAllocation(handle_, 0));
    check(api.MakePlanMany64(handle_, 3, n, nullptr, 1, 0, nullptr, 1, 0, type, batch, &work_bytes));
  }
  Transform(const Transform&) = delete;
  ~Transform() { api.Destroy(handle_); }

  // Not thread-safe. A complex-to-real transform overwrites `in`.
  void run(void* in, void* out, void* work, void* stream) {
    check(api.SetStream(handle_, stream));
    check(api.SetWorkArea(handle_, work));
    check((type_ == kRealToComplex ? api.ExecR2C : api.ExecC2R)(handle_, in, out));
  }

  size_t work_bytes = 0;

 private:
  // Delegating to this makes the destructor run if planning throws.
  explicit Transform(int type) : type_(type) { check(api.Create(&handle_)); }

  int type_, handle_ = 0;
};

}  // namespace cufft
