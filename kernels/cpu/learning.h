// The CPU's forms of the operations that kernels/backend.h has for training.
#pragma once

#include "kernels/learning.h"

namespace rondo::cpu {

void SumGroups(const Matrix& from, const Groups& groups, const Matrix& to);
void SumSquares(const Matrix& from, const Matrix& to);
void Score(const Scoring& scoring);
void Drop(Dropout dropout, const Matrix& values);
void Descend(Descent descent);

}  // namespace rondo::cpu
