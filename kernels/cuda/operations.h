// The small kernels behind a Backend's operations. Each returns its launch's status, and takes
// matrices that are not empty.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/learning.h"
#include "kernels/matrix.h"

namespace rondo::cuda {

// Whether this build holds machine code for the current device.
bool HasCodeForDevice();

cudaError_t LaunchCopy(const Matrix& from, const Matrix& to, const CopyOptions& options,
                       cudaStream_t stream);
cudaError_t LaunchSumRows(const Matrix& from, const Matrix& to, cudaStream_t stream);
cudaError_t LaunchActivate(Activation activation, const Matrix& values, cudaStream_t stream);
cudaError_t LaunchActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient,
                                   cudaStream_t stream);

cudaError_t LaunchSumGroups(const Matrix& from, const Groups& groups, const Matrix& to,
                            cudaStream_t stream);
cudaError_t LaunchSumSquares(const Matrix& from, const Matrix& to, cudaStream_t stream);
cudaError_t LaunchScore(const Scoring& scoring, cudaStream_t stream);
cudaError_t LaunchDrop(const Dropout& dropout, const Matrix& values, cudaStream_t stream);
cudaError_t LaunchDescend(const Descent& descent, cudaStream_t stream);
cudaError_t LaunchPick(const Matrix& from, const Matrix& sources, const Matrix& to,
                       cudaStream_t stream);

// Writes a factor's terms for split_product.h side by side, or one below the other, as the shape of
// `terms` has it. `from` has an even number of columns.
inline constexpr int kSplitTerms = 6;
enum class Side : uint8_t { kLeft, kRight };
cudaError_t LaunchSplit(const Matrix& from, Side side, const Matrix& terms, cudaStream_t stream);

}  // namespace rondo::cuda
