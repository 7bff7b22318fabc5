// RTP-LLM's evenly spread routing, for benchmarks.
#pragma once

#include <cstdint>
#include <vector>

namespace rtp_llm_mori {

// One period of expert ids: slot s of token t gets entry (t * moe_k + s) modulo the length.
// Throws std::invalid_argument for a layout that has no such routing.
std::vector<int32_t> FakeBalancePeriod(int expert_num, int dp_rank, int dp_size, int ep_size);

}  // namespace rtp_llm_mori
