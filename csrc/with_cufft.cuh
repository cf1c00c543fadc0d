// The refinement of any size and mask: a prologue, one batched real FFT, one spectral pass, one inverse.
#pragma once

#include <algorithm>
#include <mutex>

#include "common.cuh"
#include "cufft_api.h"

constexpr int kTileSize = 2048;

// Eq. 1 and 2, into `parts`: (Parts, B, C, F, H, W).
template <class T, int Parts>
struct Prologue {
  FpCall call;
  Tiling samples;
  float* parts;
  int64_t part_size;

  FP_DEVICE void operator()(Block block) const {
    const Tile tile = samples[block.index];
    const Inputs<T> inputs(call, samples.length, tile);
    float* out = parts + tile.row * samples.length + tile.start;
    block.each(tile.count, [&](int i) {
      const Complex sums = inputs.sums(i);
      out[i] = sums.re;
      out[i + part_size] = sums.im;
      if constexpr (Parts == 4) {
        const Complex differences = inputs.differences(i);
        out[i + 2 * part_size] = differences.re;
        out[i + 3 * part_size] = differences.im;
      }
    });
  }
};

// Eq. 4 and 5: the filter, the blend and the real-plus-imaginary recombination, into the first part.
template <int Parts>
struct Blend {
  Tiling volumes;
  Complex* spectra;
  const float* gains;
  int64_t part_size;

  FP_DEVICE void operator()(Block block) const {
    const Tile tile = volumes[block.index];
    Complex* bins = spectra + tile.row * volumes.length + tile.start;
    block.each(tile.count, [&](int i) {
      const auto term = [&](int part) {
        return read(gains + part * volumes.length + tile.start + i) * bins[part * part_size + i];
      };
      Complex sum = term(0) + term(1);
      if constexpr (Parts == 4) sum = sum + times_minus_i(term(2) + term(3));
      bins[i] = sum;
    });
  }
};

template <class T>
struct Narrow {
  Tiling all;
  const float* in;
  T* out;

  FP_DEVICE void operator()(Block block) const {
    const Tile tile = all[block.index];
    block.each(tile.count, [&](int i) { out[tile.start + i] = T(read(in + tile.start + i)); });
  }
};

template <class T, int Parts>
class CufftPlan final : public FpPlan {
 public:
  explicit CufftPlan(const FpProblem& p)
      : gains_(p.gains),
        batch_(p.batch),
        volumes_(p.batch * p.channels),
        samples_(p.channels * p.size[0] * p.size[1] * p.size[2], kTileSize),
        bins_(p.size[0] * p.size[1] * (p.size[2] / 2 + 1), kTileSize),
        forward_(p.size, Parts * volumes_, cufft::kRealToComplex),
        inverse_(p.size, volumes_, cufft::kComplexToReal) {
    const auto aligned = [](size_t bytes) { return (bytes + 511) / 512 * 512; };
    spectra_at_ = aligned(Parts * batch_ * samples_.length * sizeof(float));
    work_at_ = spectra_at_ + aligned(Parts * volumes_ * bins_.length * sizeof(Complex));
    workspace_bytes = work_at_ + std::max(forward_.work_bytes, inverse_.work_bytes);
  }

  void run(const FpCall& call) override {
    char* memory = static_cast<char*>(call.workspace);
    float* parts = reinterpret_cast<float*>(memory);
    Complex* spectra = reinterpret_cast<Complex*>(memory + spectra_at_);
    const int64_t count = batch_ * samples_.length;
    constexpr bool narrow = !std::is_same_v<T, float>;

    launch(Prologue<T, Parts>{call, samples_, parts, count}, samples_.blocks(batch_), 0, call.stream);
    const std::lock_guard<std::mutex> lock(mutex_);
    forward_.run(parts, spectra, memory + work_at_, call.stream);
    launch(Blend<Parts>{bins_, spectra, gains_, volumes_ * bins_.length}, bins_.blocks(volumes_), 0, call.stream);
    inverse_.run(spectra, narrow ? parts : call.out, memory + work_at_, call.stream);
    if constexpr (narrow) {
      const Tiling all(count, kTileSize);
      launch(Narrow<T>{all, parts, static_cast<T*>(call.out)}, all.blocks(1), 0, call.stream);
    }
  }

 private:
  const float* gains_;
  int64_t batch_, volumes_;
  Tiling samples_, bins_;
  cufft::Transform forward_, inverse_;
  size_t spectra_at_, work_at_;
  std::mutex mutex_;  // a cuFFT plan holds one stream and one work area at a time
};
