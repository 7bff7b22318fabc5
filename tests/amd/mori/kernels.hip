// MoRI's intranode kernels that our router launches, under their real names.
#include "stand_ins.h"

#include "src/ops/dispatch_combine/intranode_entry.hpp"
#include "src/ops/dispatch_combine/intranode_ll.hpp"

using namespace mori::moe;

#define KERNEL(name, T, body, flag) \
  extern "C" __global__ void name(EpDispatchCombineArgs<T> args) { body<T, flag>(args); }

KERNEL(EpDispatchIntraNodeKernel_bf16, hip_bfloat16, EpDispatchIntraNodeKernel_entry, false)
KERNEL(EpDispatchIntraNodeKernel_fp8_fnuz, __hip_fp8_e4m3_fnuz, EpDispatchIntraNodeKernel_entry, false)
KERNEL(EpDispatchIntraNodeLLKernel_bf16, hip_bfloat16, EpDispatchIntraNodeLLKernel_body, false)
KERNEL(EpCombineIntraNodeKernel_bf16_p2p, hip_bfloat16, EpCombineIntraNodeKernel_entry, true)
KERNEL(EpCombineIntraNodeKernel_f32_p2p, float, EpCombineIntraNodeKernel_entry, true)
KERNEL(EpCombineIntraNodeKernel_bf16_nop2p, hip_bfloat16, EpCombineIntraNodeKernel_entry, false)
