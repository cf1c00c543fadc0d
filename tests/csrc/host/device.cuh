// Stands in for csrc/device.cuh, so that g++ builds the real kernel bodies and plans for CPU tensors.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#define FP_DEVICE inline
#define FP_UNROLL

struct float2 {
  float x, y;
};

using Half = _Float16;

struct Bfloat16 {
  uint16_t bits;

  explicit Bfloat16(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, 4);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, 4);
    return value;
  }
};

template <class T>
T read(const T* address) {
  return *address;
}

struct Block {
  unsigned index;
  void* shared;

  // Odd blocks run backwards, so a phase that depends on its order gives a wrong result.
  template <int Unroll = 4, class Body>
  void each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(index % 2 ? count - 1 - i : i);
  }
};

inline void bind_context() {}

template <class Kernel>
inline size_t shared_limit = 48 * 1024;

template <class Kernel>
void allow_large_shared() {
  shared_limit<Kernel> = 96 * 1024;
}

// Shared memory starts as NaN, and must still be so past its end.
template <class Kernel>
void launch(Kernel kernel, int64_t blocks, size_t shared_bytes, void*) {
  static_assert(sizeof(Kernel) <= 4096, "too large for a kernel's parameters");
  if (shared_bytes > shared_limit<Kernel>) throw std::runtime_error("too much shared memory");
  for (int64_t index = 0; index < blocks; ++index) {
    std::vector<float> shared(shared_bytes / 4 + 1024, NAN);
    kernel(Block{unsigned(index), shared.data()});
    for (size_t i = shared_bytes / 4; i < shared.size(); ++i)
      if (!std::isnan(shared[i])) throw std::runtime_error("wrote past the end of shared memory");
  }
}
