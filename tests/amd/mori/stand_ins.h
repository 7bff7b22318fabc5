// What these kernels use from ROCm's headers and device library, beyond the HIP headers in Triton's wheel.
#pragma once
#include <hip/hip_runtime.h>

#include <cassert>

#define __assert_fail(...) __builtin_trap()

// Grids and workgroups have one dimension.
#define OCKL extern "C" __device__ __attribute__((always_inline))
OCKL size_t __ockl_get_local_id(unsigned axis) { return axis ? 0 : __builtin_amdgcn_workitem_id_x(); }
OCKL size_t __ockl_get_group_id(unsigned axis) { return axis ? 0 : __builtin_amdgcn_workgroup_id_x(); }
OCKL size_t __ockl_get_local_size(unsigned axis) { return axis ? 1 : __builtin_amdgcn_workgroup_size_x(); }
OCKL size_t __ockl_get_num_groups(unsigned axis) { return axis ? 1 : *(unsigned*)__builtin_amdgcn_implicitarg_ptr(); }
OCKL bool __ockl_wfany_i32(int holds) { return __builtin_amdgcn_ballot_w64(holds); }

struct hip_bfloat16 {
  __bf16 data;
  hip_bfloat16() = default;
  __host__ __device__ explicit hip_bfloat16(float x) : data(x) {}
  __host__ __device__ operator float() const { return data; }
};

// Dispatch only copies these.
struct __hip_fp8_e4m3 { unsigned char bits; };
struct __hip_fp8_e4m3_fnuz { unsigned char bits; };

// Only the quantising combines, which are not compiled here, call this.
namespace mori::core {
template <typename Code, typename T, typename... Rest>
__device__ void WarpQuantizeToFp8Blockwise(Rest...);
}
