#include "server/loader/native_model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "base/format.h"

namespace rondo {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using Shapes = std::map<std::string, Shape>;

NamedTensors Zeros(const Shapes& shapes) {
  NamedTensors tensors;
  for (const auto& [name, shape] : shapes) tensors[name] = Tensor::Zeros(DType::kF32, shape);
  return tensors;
}

// One layer with 3 inputs and 5 hidden units, and `more`, which takes precedence.
Shapes Stack(const std::string& prefix, int64_t gates, Shapes more = {}) {
  more.insert({{prefix + "weight_ih_l0", {gates * 5, 3}},
               {prefix + "weight_hh_l0", {gates * 5, 5}},
               {prefix + "bias_ih_l0", {gates * 5}},
               {prefix + "bias_hh_l0", {gates * 5}}});
  return more;
}

std::string Refusal(const Shapes& shapes, std::string_view config = "{}") {
  const Result<Model> model = BuildModel(Zeros(shapes), config);
  return model ? "" : model.error().message;
}

std::string Suggestion(const Shapes& shapes) {
  const std::string refusal = Refusal(shapes);
  return refusal.substr(refusal.find('{'));
}

TEST(BuildModel, ReadsAStackUnderAnyPrefixWithoutAConfig) {
  for (const char* prefix : {"", "rnn.", "module.encoder.gru.", "_orig_mod.a_"}) {
    const Model model = BuildModel(Zeros(Stack(prefix, 3)), "{}").value();
    EXPECT_EQ(model.stack().spec.cell, Cell::kGru);
    EXPECT_EQ(model.stack().input_size(), 3);
    EXPECT_THAT(model.stack().GradientNames(), Contains(Format("grad.{}bias_hh_l0", prefix)));
  }
}

TEST(BuildModel, ReadsACellWithoutBias) {
  const Model model =
      BuildModel(Zeros({{"weight_ih", {20, 3}}, {"weight_hh", {20, 5}}}), "{}").value();
  EXPECT_EQ(model.stack().spec.cell, Cell::kLstm);
  EXPECT_FALSE(model.stack().spec.bias);
}

TEST(BuildModel, ReadsAConfigWithAByteOrderMarkAndCrlf) {
  const Result<Model> model =
      BuildModel(Zeros(Stack("", 4)), "\xEF\xBB\xBF{\r\n\"precision\": \"bf16\"\r\n}\r\n");
  EXPECT_EQ(model.value().stack().spec.precision, DType::kBF16);
}

TEST(BuildModel, SuggestsAConfigThatLoads) {
  const Shapes shapes = Stack("module.rnn.", 1,
                              {{"module.embed.weight", {9, 4}},
                               {"module.in.weight", {3, 4}},
                               {"module.in.bias", {3}},
                               {"module.fc.weight", {2, 5}},
                               {"module.fc.bias", {2}},
                               {"module.norm.weight", {5}}});
  EXPECT_EQ(
      Suggestion(shapes),
      R"({"before":[{"embedding":"embed"},{"linear":"in"}],"recurrent":{"activation":"tanh"},)"
      R"("after":[{"linear":"fc"}],"ignore":["norm"]})");
  const Model model = BuildModel(Zeros(shapes), Suggestion(shapes)).value();
  EXPECT_EQ(model.stack().input_size(), 4);
  EXPECT_EQ(model.stack().output_size(), 2);
}

TEST(BuildModel, AsksWhichOfTwoStacksIsMeant) {
  const Shapes shapes = Stack("a.", 4, Stack("b.", 3));
  EXPECT_THAT(Refusal(shapes), HasSubstr(R"(the stacks "a", "b")"));
  EXPECT_THAT(Refusal(shapes, Suggestion(shapes)), HasSubstr(R"("ignore":["b"])"));
  EXPECT_EQ(Refusal(shapes, R"({"ignore": ["a"]})"), "");
}

TEST(BuildModel, AnIgnoredTensorTakesNoPart) {
  const Shapes shapes = Stack("", 4, {{"fc.weight", {2, 5}}, {"fc.bias", {2}}});
  const Result<Model> model =
      BuildModel(Zeros(shapes), R"({"after": [{"linear": "fc"}], "ignore": ["fc.bias"]})");
  EXPECT_TRUE(std::get<Linear>(model.value().stack().after[0]).bias.values.empty());
}

TEST(BuildModel, NamesABadTensorAndWhatWasExpected) {
  EXPECT_THAT(Refusal(Stack("", 4, {{"bias_hh_l0", {19}}})),
              AllOf(HasSubstr(R"("bias_hh_l0" has shape [19])"), HasSubstr("needs [20]")));
  EXPECT_THAT(Refusal(Stack("", 4, {{"weight_ih_l1", {20, 5}}})),
              HasSubstr(R"(no tensor "weight_hh_l1")"));
  EXPECT_THAT(Refusal(Stack("", 2)), HasSubstr("4 (LSTM), 3 (GRU) or 1 (RNN)"));
  EXPECT_THAT(Refusal(Stack("", 4, {{"weight_hh_l0", {20, 0}}})), HasSubstr("not empty"));
  EXPECT_THAT(Refusal({{"conv.weight", {2, 2}}}), HasSubstr(R"(the file has "conv.weight")"));
  EXPECT_THAT(Refusal(Stack("", 4, {{"fc.weight", {2, 6}}}), R"({"after": [{"linear": "fc"}]})"),
              AllOf(HasSubstr(R"("fc.weight" has shape [2, 6])"), HasSubstr("needs [2, 5]")));
}

TEST(BuildModel, RefusesAWeightThatItsPrecisionCannotHold) {
  NamedTensors tensors = Zeros(Stack("", 3));
  tensors["bias_ih_l0"] = Tensor::FromFloats({15}, std::vector(15, 1e6F));
  EXPECT_TRUE(BuildModel(tensors, "{}"));
  EXPECT_THAT(BuildModel(tensors, R"({"precision": "f16"})").error().message,
              HasSubstr("bias_ih_l0"));
  tensors["bias_ih_l0"] = Tensor::FromFloats({15}, std::vector(15, NAN));
  EXPECT_THAT(BuildModel(tensors, "{}").error().message, HasSubstr("holds nan"));
}

TEST(BuildModel, APaddingIdIsOneOfTheEmbeddings) {
  const Shapes shapes = Stack("", 4, {{"e.weight", {7, 3}}});
  EXPECT_EQ(Refusal(shapes, R"({"before": [{"embedding": "e", "paddingId": 6}]})"), "");
  EXPECT_THAT(Refusal(shapes, R"({"before": [{"embedding": "e", "paddingId": 7}]})"),
              HasSubstr("has 7 ids"));
}

TEST(BuildModel, NamesWhatIsWrongWithAConfig) {
  const std::map<std::string, std::string> causes = {
      {R"({"presicion": "f16"})", "presicion"},
      {R"({"precision": "fp16"})", "f32, f16, bf16 and int8"},
      {R"({"recurrent": {"activation": "relu"}})", "only a plain RNN"},
      {R"({"recurrent": {"resetBefore": true}})", "only a GRU"},
      {R"({"after": [{"activation": "gelu"}]})", "gelu"},
      {R"({"after": [{"linear": "fc"}]})", "fc.weight"},
      {R"({"before": [{"lastStep": true}]})", "out of place"},
      {R"({"after": [{"lastStep": true}, {"lastStep": true}]})", "out of place"},
      {R"({"ignore": ["norm"]})", "norm"},
      {R"({"after": [{"activation": "relu", "paddingId": 0}]})", "paddingId"},
      {R"({"after": [{"activation": "relu"}], "after": [{"activation": "tanh"}]})", "repeated"},
      {"{", "does not parse"}};
  for (const auto& [config, cause] : causes)
    EXPECT_THAT(Refusal(Stack("", 4), config), HasSubstr(cause));
}

}  // namespace
}  // namespace rondo
