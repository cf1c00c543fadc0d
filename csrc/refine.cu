// The refinement as one native call. See refine.h.
#include <cstring>

#include "on_chip.cuh"
#include "with_cufft.cuh"

namespace {

template <class Body>
const char* reporting_errors(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

// Python's bytes promise no alignment.
template <class Struct>
Struct unpack(const void* bytes) {
  Struct value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
FpPlan* make_plan(const FpProblem& problem) {
  if (problem.roots) return new OnChipPlan<T>(problem);
  if (problem.parts == 2) return new CufftPlan<T, 2>(problem);
  return new CufftPlan<T, 4>(problem);
}

}  // namespace

FP_API fp_load_cufft(const char* path) {
  return reporting_errors([&] { cufft::load(path); });
}

FP_API fp_plan_create(const void* bytes, FpPlan** plan, size_t* workspace_bytes) {
  return reporting_errors([&] {
    const auto problem = unpack<FpProblem>(bytes);
    bind_context();
    *plan = problem.dtype == kFloat16    ? make_plan<Half>(problem)
            : problem.dtype == kBfloat16 ? make_plan<Bfloat16>(problem)
                                         : make_plan<float>(problem);
    *workspace_bytes = (*plan)->workspace_bytes;
  });
}

FP_API fp_plan_destroy(FpPlan* plan) {
  return reporting_errors([&] { delete plan; });
}

FP_API fp_refine(const void* bytes) {
  return reporting_errors([&] {
    const auto call = unpack<FpCall>(bytes);
    call.plan->run(call);
  });
}
