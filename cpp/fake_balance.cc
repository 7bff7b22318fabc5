#include "cpp/fake_balance.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace rtp_llm_mori {

std::vector<int32_t> FakeBalancePeriod(int expert_num, int dp_rank, int dp_size, int ep_size) {
  using std::to_string;
  if (ep_size < 1 || ep_size > expert_num) {
    throw std::invalid_argument("ep_size is " + to_string(ep_size) +
                                "; fake balance needs it between 1 and expert_num, " + to_string(expert_num));
  }
  if (dp_rank < 0 || dp_rank >= dp_size) {
    throw std::invalid_argument("dp_rank is " + to_string(dp_rank) + "; it must be at least 0 and below dp_size, " +
                                to_string(dp_size));
  }
  const int per_rank = expert_num / ep_size;
  const int64_t first_rank = int64_t{ep_size} * dp_rank / dp_size;
  // In float32, as RTP-LLM has it: exact arithmetic gives other ids for some layouts.
  const float stride = std::max(static_cast<float>(per_rank) / static_cast<float>(dp_size), 1.0f);
  const auto first_expert = static_cast<int64_t>(static_cast<float>(dp_rank) * stride);

  std::vector<int32_t> ids(ep_size * per_rank);
  for (int i = 0; i < ep_size * per_rank; ++i) {
    ids[i] = static_cast<int32_t>((first_rank + i) % ep_size * per_rank + (first_expert + i / ep_size) % per_rank);
  }
  return ids;
}

}  // namespace rtp_llm_mori
