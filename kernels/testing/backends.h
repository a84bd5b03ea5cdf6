// The back ends that the conformance tests run on.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "kernels/backend.h"
#include "kernels/testing/value_of.h"

namespace rondo::testing {

// "cuda" is the GPU as it serves. The others whose names begin like that force one path on it.
inline constexpr std::array<std::string_view, 7> kBackends = {
    "reference", "cpu", "cudnn", "cuda", "cuda_portable", "cuda_stepwise", "cuda_tiled"};

// "cpu" has the best of this processor's instruction sets. These have the others: "cpu_sse2".
std::span<const std::string> LesserCpuBackends();

class BackendTest : public ::testing::Test {
 protected:
  // Skips the test where the back end does not open, or with RONDO_REQUIRE_GPU set, fails it.
  // Tests share each back end, as requests do.
  void Open(std::string_view name);

  Backend& backend() const { return *backend_; }

 private:
  Backend* backend_ = nullptr;
};

}  // namespace rondo::testing
