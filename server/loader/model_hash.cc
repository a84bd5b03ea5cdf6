#include "server/loader/model_hash.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include <array>
#include <memory>
#include <span>
#include <utility>

#include "base/format.h"

namespace rondo {
namespace {

class Digest {
 public:
  Digest() { EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr); }

  // A line of text that ends in the count of the values, and then their bytes.
  void Add(std::string_view label, std::span<const float> values = {}) { AddValues(label, values); }

  void AddValues(std::string_view label, auto values) {
    const std::string line = Format("{} {}\n", label, values.size());
    EVP_DigestUpdate(context_.get(), line.data(), line.size());
    EVP_DigestUpdate(context_.get(), values.data(), values.size_bytes());
  }

  void Add(const Operation& operation) {
    constexpr std::array kActivations = {"relu", "tanh", "sigmoid", "softmax", "log_softmax"};
    if (const auto* linear = std::get_if<Linear>(&operation)) {
      Add("linear", linear->weight.values);
      Add("bias", linear->bias.values);
    } else if (const auto* activation = std::get_if<Activation>(&operation)) {
      Add(kActivations.at(std::to_underlying(*activation)));
    } else {
      Add("last_step");
    }
  }

  std::string Hexadecimal() {
    std::array<unsigned char, 32> sum{};
    EVP_DigestFinal_ex(context_.get(), sum.data(), nullptr);
    return absl::BytesToHexString({reinterpret_cast<const char*>(sum.data()), sum.size()});
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free};
};

}  // namespace

std::string HashOfParts(std::span<const std::string_view> parts) {
  Digest digest;
  for (const std::string_view part : parts) digest.AddValues("part", std::span(part));
  return digest.Hexadecimal();
}

std::string HashOf(const BareStack& model) {
  const StackSpec& spec = model.spec;
  Digest digest;
  if (model.embedding) digest.Add("embedding", model.embedding->values);
  for (const Operation& operation : model.before) digest.Add(operation);
  digest.Add(Format("{} {} {} {} {} {} {}", Name(spec.cell), Name(spec.precision), spec.layers,
                    spec.directions, spec.input_size, spec.hidden_size, spec.projection_size));
  for (const LayerWeights& layer : model.weights) {
    for (const Weight weight : kWeights) digest.Add(Name(weight), layer[weight]);
  }
  for (const Operation& operation : model.after) digest.Add(operation);
  return digest.Hexadecimal();
}

}  // namespace rondo
