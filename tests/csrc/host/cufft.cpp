// A slow cuFFT for the host. Like the real one, it fills its work area and spoils an inverse's input.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <vector>

namespace {

using Volume = std::vector<std::complex<double>>;
constexpr size_t kWorkBytes = 1000;

struct Plan {
  long long size[3], batch;
  int type, allocates = 1;
  void* work = nullptr;
};

Plan plans[1 << 12];
int created = 0, destroyed = 0;

void dft(Volume& x, const long long* size, double sign) {
  long long stride = x.size();
  for (int axis = 0; axis < 3; ++axis) {
    const long long n = size[axis];
    stride /= n;
    Volume roots(n), y(x.size());
    for (long long k = 0; k < n; ++k) roots[k] = std::polar(1.0, sign * 2 * M_PI * k / n);
    for (size_t i = 0; i < x.size(); ++i) {
      const long long k = i / stride % n;
      for (long long j = 0; j < n; ++j) y[i] += x[i + (j - k) * stride] * roots[j * k % n];
    }
    x = y;
  }
}

bool start(const Plan& plan, int type) {
  if (plan.type != type || plan.allocates || !plan.work) return false;
  std::memset(plan.work, 0xff, kWorkBytes);
  return true;
}

}  // namespace

extern "C" {

int live_plans() { return created - destroyed; }
int cufftCreate(int* handle) { return plans[*handle = created++ % (1 << 12)] = {}, 0; }
int cufftDestroy(int) { return ++destroyed, 0; }
int cufftSetAutoAllocation(int handle, int allocate) { return plans[handle].allocates = allocate, 0; }
int cufftSetStream(int, void*) { return 0; }
int cufftSetWorkArea(int handle, void* work) { return plans[handle].work = work, 0; }

int cufftMakePlanMany64(int handle, int rank, long long* size, long long* in_embed, long long, long long,
                        long long* out_embed, long long, long long, int type, long long batch, size_t* work_bytes) {
  if (rank != 3 || in_embed || out_embed) return 4;
  std::copy(size, size + 3, plans[handle].size);
  plans[handle].batch = batch;
  plans[handle].type = type;
  *work_bytes = kWorkBytes;
  return 0;
}

int cufftExecR2C(int handle, float* in, std::complex<float>* out) {
  const Plan& plan = plans[handle];
  if (!start(plan, 0x2a)) return 1;
  const auto [f, h, w] = plan.size;
  for (long long b = 0; b < plan.batch; ++b, in += f * h * w) {
    Volume x(in, in + f * h * w);
    dft(x, plan.size, -1);
    for (size_t i = 0; i < x.size(); ++i)
      if (i % w <= size_t(w / 2)) *out++ = x[i];
  }
  return 0;
}

int cufftExecC2R(int handle, std::complex<float>* in, float* out) {
  const Plan& plan = plans[handle];
  if (!start(plan, 0x2c)) return 1;
  const auto [f, h, w] = plan.size;
  for (long long b = 0; b < plan.batch; ++b) {
    Volume x(f * h * w);
    for (size_t i = 0; i < x.size(); ++i) {
      const long long k = i % w;
      if (k > w / 2) continue;
      x[i] = *in * (k == 0 || 2 * k == w ? 1.0f : 2.0f);  // a bin stands for its mirror image too
      *in++ = NAN;
    }
    dft(x, plan.size, 1);
    for (const auto value : x) *out++ = value.real();
  }
  return 0;
}
}
