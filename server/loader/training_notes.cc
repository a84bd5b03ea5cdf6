#include "server/loader/training_notes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "files/json_depth.h"

namespace rondo {
namespace {

using Json = nlohmann::json;

// Calls `read` with the JSON under that key, if there is any.
Status Read(const Metadata& metadata, const std::string& key, const auto& read) try {
  if (!metadata.contains(key)) return {};
  RONDO_TRY(CheckJsonDepth("the file's " + Quoted(key), metadata.at(key)));
  read(Json::parse(metadata.at(key)));
  return {};
} catch (const Json::exception& error) {
  return Invalid("the file's {} does not parse: {}", Quoted(key), Quoted(error.what()));
}

// A config of the user's may have other layers than those that the dropout was recorded for.
void CheckDropout(const BareStack& stack, TrainingNotes& notes) {
  const auto is_rate = [](float rate) { return rate >= 0 && rate <= 1; };
  const auto fits = [&](std::vector<float>& rates, size_t operations) {
    if (std::ranges::count(rates, 0.0F) == std::ssize(rates)) rates.clear();
    return rates.empty() || (rates.size() == operations + 1 && std::ranges::all_of(rates, is_rate));
  };
  if (!fits(notes.dropout_before, stack.before.size()) ||
      !fits(notes.dropout_after, stack.after.size()) || !is_rate(notes.dropout_between_layers)) {
    notes.refusal =
        "the file's dropout does not fit the layers of its config; save the module again";
  }
}

}  // namespace

Status ReadTrainingNotes(const Metadata& metadata, Model& model) {
  TrainingNotes& notes = model.training;
  if (metadata.contains("rondo.module")) model.module = metadata.at("rondo.module");
  if (metadata.contains("rondo.untrainable")) notes.refusal = metadata.at("rondo.untrainable");
  RONDO_TRY(Read(metadata, "rondo.frozen", [&](const Json& json) { json.get_to(notes.frozen); }));
  RONDO_TRY(Read(metadata, "rondo.ties", [&](const Json& json) { json.get_to(notes.ties); }));
  if (!model.is_stack()) return {};
  RONDO_TRY(Read(metadata, "rondo.dropout", [&](const Json& json) {
    notes.dropout_before = json.value("before", std::vector<float>());
    notes.dropout_after = json.value("after", std::vector<float>());
    notes.dropout_between_layers = json.value("stack", 0.0F);
  }));
  CheckDropout(model.stack(), notes);
  return {};
}

}  // namespace rondo
