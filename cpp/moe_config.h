// The one object that carries a layer's shape and the user's options to the factory.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace rtp_llm_mori {

// Type, name, default, scope, rule, help. A size of 0 means "not given yet".
#define MOE_OPTIONS(X)                                                                                     \
  X(int64_t, hidden_size, 0, kModel, Range(1, 1 << 20), "width of a token")                                \
  X(int64_t, intermediate_size, 0, kModel, Range(1, 1 << 20), "inner width of one expert")                 \
  X(int64_t, expert_num, 0, kModel, Range(1, 1 << 14), "routed experts, over all ranks")                   \
  X(int64_t, moe_k, 0, kModel, Range(1, 128), "experts for each token")                                    \
  X(int64_t, layer_num, 0, kModel, Range(1, 1 << 10), "the model's layers, dense ones included")           \
  X(int64_t, expert_group_num, 1, kModel, Range(1, 1 << 14), "groups of experts that the gate routes by")  \
  X(std::string, activation, "silu", kModel,                                                               \
    OneOf({"silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "silu_then_clamp", "situ", "relu2"}),           \
    "the function between an expert's two GEMMs")                                                          \
  X(double, swiglu_limit, 0, kModel, Range(0, 1e9),                                                        \
    "clamp on the activation's inputs; 0 means none, or 7 for gpt_oss")                                    \
  X(double, swiglu_alpha, 1.702, kModel, Range(0, 1e9), "slope of the sigmoid in gpt_oss")                 \
  X(double, situ_beta, 4, kModel, Range(0, 1e9), "soft cap on gate in situ; 0 means none")                 \
  X(double, situ_linear_beta, 25, kModel, Range(0, 1e9), "soft cap on up in situ; 0 means none")           \
  X(std::string, activation_dtype, "auto", kModel, OneOf({"auto", "bfloat16", "float16", "float32"}),      \
    "dtype of the tokens; auto is that of the weights, or bfloat16 if they are quantised")                 \
  X(bool, fp4_activations, false, kModel, Any(), "the MXFP4 checkpoint was made for MXFP4 activations")    \
  X(bool, fp8_activations, false, kModel, Any(), "MXFP4 experts may round activations to MXFP8")           \
  X(bool, weight_on_input, false, kModel, Any(), "routing weights scale experts' inputs, not outputs")     \
  X(int64_t, tp_size, 1, kModel, Range(1, 1 << 14), "consecutive ranks that hold the same tokens")         \
  X(bool, partial_sums, false, kModel, Any(), "all ranks hold the same tokens, and the host adds them up") \
  X(bool, use_mori_ep, false, kRuntime, Any(), "carry tokens between ranks with MoRI")                     \
  X(bool, fake_balance_expert, false, kRuntime, Any(),                                                     \
    "route evenly, for benchmarks; makes the output meaningless")                                          \
  X(int64_t, max_tokens_per_rank, 4096, kRuntime, Range(1, 1 << 20),                                       \
    "tokens that a rank sends in one round; larger batches take more rounds")                              \
  X(double, timeout_s, 300, kRuntime, Range(0.001, 1e6), "seconds to wait for another rank")               \
  X(std::string, router, "auto", kRuntime, Any(), "insist on this router")                                 \
  X(std::string, executor, "auto", kRuntime, Any(), "insist on this executor")                             \
  X(std::string, wire_format, "auto", kRuntime, OneOf({"auto", "none", "fp8", "mxfp4"}),                   \
    "quantise tokens before sending them; auto does so only where the executor would anyway")              \
  X(std::string, placement_file, "", kRuntime, Any(), "where experts start, from the balance command")     \
  X(int64_t, redundant_expert, 0, kRuntime, Range(0, 512), "spare slots for replicas, over all ranks")     \
  X(int64_t, rebalance_steps, 0, kRuntime, Range(0, 1e9),                                                  \
    "move experts to suit their load every so many steps; 0 is never")                                     \
  X(std::string, save_load_file, "", kRuntime, Any(), "record each expert's tokens in this load file")     \
  X(std::string, tuning_file, "", kRuntime, Any(), "launch settings written by the tune command")

struct MoeConfig {
#define MOE_FIELD(type, name, initial, ...) type name = initial;
  MOE_OPTIONS(MOE_FIELD)
#undef MOE_FIELD

  // Checks what no single option can. Throws std::invalid_argument, as do Option's methods.
  void Validate() const;
};

using Value = std::variant<bool, int64_t, double, std::string>;

// What describes the model comes from the model, so only runtime options read the environment.
enum Scope { kModel, kRuntime };

struct Rule {
  double lowest = 0, highest = 0;
  std::vector<std::string> choices;
};

struct Option {
  std::string name;
  std::variant<bool MoeConfig::*, int64_t MoeConfig::*, double MoeConfig::*, std::string MoeConfig::*> field;
  Scope scope;
  Rule rule;
  std::string help;

  Value Get(const MoeConfig& config) const;
  void Set(MoeConfig& config, const Value& value) const;
  // `source` is what the user typed the text after, for the error message.
  Value Parse(std::string_view text, std::string_view source) const;
  // Empty for an option that reads none.
  std::string EnvironmentVariable() const;
};

const std::vector<Option>& Options();

// Fills every runtime option that is not among `given` from its variable, where that is set.
void ReadEnvironment(MoeConfig& config, const std::vector<std::string>& given);

}  // namespace rtp_llm_mori
