// The table of well-known files. docs/models.md says where each is from.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace rondo::onnx {

struct WellKnownFile {
  std::string_view title, sha256, config;
  int64_t sample_rate = 0, delay = 0;  // As in Signature.
};

// Snapshots carry the hash of a file with its config, so a row never changes. A file has a row for
// each setting of its constants, the usual one first. A frame is for a file that runs on other
// widths too, and gives nonsense there.
inline constexpr auto kWellKnownFiles = std::to_array<WellKnownFile>({
    {"Silero VAD v6", "1a153a22f4509e292a94e67d6f9b85e8deb25b4988682b7e174c65279d8788e3",
     R"({"state": [{"input": "state", "output": "stateN"}],
         "constants": {"sr": 16000}, "overlap": 64, "frame": 512})",
     16000},
    {"Silero VAD v6", "1a153a22f4509e292a94e67d6f9b85e8deb25b4988682b7e174c65279d8788e3",
     R"({"state": [{"input": "state", "output": "stateN"}],
         "constants": {"sr": 8000}, "overlap": 32, "frame": 256})",
     8000},
    {"DTLN's first stage", "22b91cae3855e5a0620e66a917ca6c82c58db0e842c770f58d86751c5e8d4ae3",
     R"({"state": [{"input": "input_3", "output": "tf_op_layer_stack_2"}]})", 16000},
    {"DTLN's second stage", "e20c92f9233fccf29cddf86970d0d0161a03aebccc26d6f4d5639c4d5ec2e639",
     R"({"state": [{"input": "input_5", "output": "tf_op_layer_stack_5"}]})", 16000},
    {"GTCRN", "b4718df6228e7bdf1a8a435cf98f838636eb2fd331acabf86ba87c5192ebcb87",
     R"({"state": [{"input": "conv_cache", "output": "conv_cache_out"},
                   {"input": "tra_cache", "output": "tra_cache_out"},
                   {"input": "inter_cache", "output": "inter_cache_out"}]})",
     16000},
    {"FastEnhancer T", "766dbc5203d43b8e8589c2ec9cd9043071541eeec28ac5635cb927f134ac1bf0",
     R"({"state": [{"input": "cache_in_0", "output": "cache_out_0"},
                   {"input": "cache_in_1", "output": "cache_out_1"},
                   {"input": "cache_in_2", "output": "cache_out_2"},
                   {"input": "cache_in_3", "output": "cache_out_3"}]})",
     16000, 256},
    {"DeepFilterNet3's mask decoder",
     "e1c69a1517f16a97cec2f8a0658167bbe1c827b4f3ef3b203d13247086d27506",
     R"({"state": [{"input": "erb_h0", "output": "erb_h1"}]})"},
    {"the B2W robot's policy", "3117407a6d984a06d489d4b55b1f8962492686b7e8ebdb8a33bf838bae46d44e",
     R"({"state": [{"input": "h_in", "output": "h_out"}, {"input": "c_in", "output": "c_out"}]})"},
    {"a Neural Amp Modeler LSTM",
     "5421669306b2bd9b32aa8778956ec68913a8cadf41c0a9b0bf9d823dc3054dfa",
     R"({"state": [{"input": "hin", "output": "hout"}, {"input": "cin", "output": "cout"}]})"},
    {"mlfmu's wind generator", "bba8b699a7b26ed743d712ddbcf5e7a877a4fa0c0e617eaeb99d27429c5a0b2c",
     R"({"state": [{"input": "state", "output": "output_1",
                    "keepOutput": true, "first": [10, 180]}]})"},
});

}  // namespace rondo::onnx
