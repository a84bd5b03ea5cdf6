// The steps that one sequence has taken since its snapshot.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "proto/rondo/v1/rondo.pb.h"

namespace rondo {

// Every chunk passes through it, so a steady sequence's only copies its bytes.
class Journal {
 public:
  // It keeps its room from snapshot to snapshot.
  void Reserve(size_t bytes);
  void Clear();

  // `bytes` are that many of x's steps.
  void Append(const v1::Tensor& x, int64_t steps, std::string_view bytes);

  // A tensor for each run of steps of one type.
  std::vector<v1::Tensor> Runs() const;

 private:
  struct Start {
    v1::DataType type;
    std::vector<int64_t> shape;  // Of its first x. A model has one width, so the type tells it.
    int64_t step;
    size_t byte;
  };

  std::string bytes_;
  int64_t steps_ = 0;
  v1::DataType last_type_{};
  std::vector<Start> starts_;
};

}  // namespace rondo
