// Compiles only if csrc/cufft_api.h agrees with cuFFT's own header.
#include <cufft.h>

#include "cufft_api.h"

// Ours may say int for an enum, and void* for any pointer.
template <class Ours, class Theirs>
constexpr bool same = std::is_same_v<Ours, Theirs> ||
                      (std::is_same_v<Ours, int> && std::is_enum_v<Theirs> && sizeof(Theirs) == sizeof(int)) ||
                      (std::is_same_v<Ours, void*> && std::is_pointer_v<Theirs>);

template <class... Ours, class... Theirs>
constexpr bool agree(int (*cufft::Api::*)(Ours...), cufftResult (*)(Theirs...)) {
  return (same<Ours, Theirs> && ...);
}

#define AGREE(name) static_assert(agree(&cufft::Api::name, cufft##name))
AGREE(Create);
AGREE(Destroy);
AGREE(SetAutoAllocation);
AGREE(MakePlanMany64);
AGREE(SetStream);
AGREE(SetWorkArea);
AGREE(ExecR2C);
AGREE(ExecC2R);
static_assert(cufft::kRealToComplex == CUFFT_R2C && cufft::kComplexToReal == CUFFT_C2R);
static_assert(cufft::kAllocationFailed == CUFFT_ALLOC_FAILED);
