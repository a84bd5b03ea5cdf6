// The derivatives of the operations on single elements. At a kink they are PyTorch's.
#include <numbers>

#include "graph/gradients/rules.h"

namespace rondo::graph {
namespace {

// A value with arithmetic, so that the rules read as formulas.
struct Term {
  Term Apply(Op op) const { return {b, b->Apply(op, value)}; }
  Term Apply(Op op, const Term& other) const { return {b, b->Apply(op, value, other.value)}; }
  Term Number(double number) const { return {b, b->Float(number)}; }
  // Of a truth value.
  Term Choose(const Term& yes, const Term& no) const {
    return {b, b->Apply(Op::kSelect, value, yes.value, no.value)};
  }

  Term operator+(const Term& other) const { return Apply(Op::kAdd, other); }
  Term operator-(const Term& other) const { return Apply(Op::kSub, other); }
  Term operator*(const Term& other) const { return Apply(Op::kMul, other); }
  Term operator/(const Term& other) const { return Apply(Op::kDiv, other); }
  Term operator<(const Term& other) const { return Apply(Op::kLess, other); }
  Term operator-() const { return Apply(Op::kNeg); }

  Builder* b;
  Value value;
};

class MapRule {
 public:
  explicit MapRule(const Derivation& map)
      : map_(map), g_{&map.b, map.gradient}, zero_(g_.Number(0)), one_(g_.Number(1)) {}

  Contribution For(Op op, size_t operand) const {
    const bool first = operand == 0;
    if (op == Op::kNeg || op == Op::kAdd || op == Op::kSub)
      return {g_.value, {}, op == Op::kNeg || (op == Op::kSub && !first)};
    if (op == Op::kMul) return {g_.value, (first ? b() : a()).value};
    if (op == Op::kDiv && !first) return {g_.value, (y() / b()).value, /*negated=*/true};
    return {(Arity(op) == 1 ? OfOne(op) : OfSeveral(op, operand)).value};
  }

 private:
  Term a() const { return {&map_.b, map_.operand(0)}; }
  Term b() const { return {&map_.b, map_.operand(1)}; }
  Term y() const { return {&map_.b, map_.value()}; }

  Term OfOne(Op op) const {
    switch (op) {
      case Op::kAbs:
        return g_ * a().Apply(Op::kSign);
      case Op::kRelu:
        return y().Apply(Op::kLessOrEqual, zero_).Choose(zero_, g_);
      case Op::kSigmoid:
        return g_ * y() * (one_ - y());
      case Op::kTanh:
        return g_ * (one_ - y() * y());
      case Op::kSqrt:
        return g_ / (y() + y());
      case Op::kExp:
        return g_ * y();
      case Op::kLog:
        return g_ / a();
      case Op::kSoftplus:
        return g_ * a().Apply(Op::kSigmoid);
      case Op::kErf:
        return g_ * (-(a() * a())).Apply(Op::kExp) * g_.Number(2 * std::numbers::inv_sqrtpi);
      case Op::kSin:
        return g_ * a().Apply(Op::kCos);
      case Op::kCos:
        return -g_ * a().Apply(Op::kSin);
      case Op::kTan:
        return g_ * (one_ + y() * y());
      case Op::kAsin:
      case Op::kAcos:
        return (op == Op::kAsin ? g_ : -g_) / (one_ - a() * a()).Apply(Op::kSqrt);
      case Op::kAtan:
        return g_ / (one_ + a() * a());
      case Op::kSinh:
        return g_ * a().Apply(Op::kCosh);
      case Op::kCosh:
        return g_ * a().Apply(Op::kSinh);
      case Op::kAsinh:
        return g_ / (a() * a() + one_).Apply(Op::kSqrt);
      case Op::kAcosh:
        return g_ / (a() * a() - one_).Apply(Op::kSqrt);
      case Op::kAtanh:
        return g_ / (one_ - a() * a());
      default:  // A copy, or a change of precision.
        return g_;
    }
  }

  Term OfSeveral(Op op, size_t operand) const {
    const bool first = operand == 0;
    switch (op) {
      case Op::kDiv:
        return g_ / b();
      case Op::kRemainder:
        return first ? g_ : g_ * ((y() - a()) / b()).Apply(Op::kRound);
      case Op::kPow:
        return (first ? b() : a())
            .Apply(Op::kEqual, zero_)
            .Choose(zero_, first ? g_ * b() * a().Apply(Op::kPow, b() - one_)
                                 : g_ * y() * a().Apply(Op::kLog));
      case Op::kMax:
      case Op::kMin:
        return OfExtreme(op, first ? a() : b(), first ? b() : a());
      case Op::kLeakyRelu:
        return (zero_ < a()).Choose(first ? g_ : zero_, g_ * (first ? b() : a()));
      case Op::kElu: {
        const Term power = a().Apply(Op::kExp);
        return (zero_ < a()).Choose(first ? g_ : zero_, g_ * (first ? b() * power : power - one_));
      }
      default:
        return operand == 1 ? a().Choose(g_, zero_) : a().Choose(zero_, g_);
    }
  }

  // Two equal values share the gradient, but a bound takes none of it.
  Term OfExtreme(Op op, const Term& own, const Term& other) const {
    const Term tied = map_.b.IsConstant(other.value)
                          ? g_
                          : own.Apply(Op::kEqual, other).Choose(g_ * g_.Number(0.5), g_);
    return (op == Op::kMax ? own < other : other < own).Choose(zero_, tied);
  }

  const Derivation& map_;
  Term g_, zero_, one_;
};

}  // namespace

void DeriveMap(const Derivation& map, size_t operand) {
  map.add(map.node.operands[operand], MapRule(map).For(map.node.as<Map>()->op, operand));
}

}  // namespace rondo::graph
