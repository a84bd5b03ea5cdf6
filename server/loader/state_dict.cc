#include "server/loader/state_dict.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

std::string Unwrapped(std::string_view name) {
  std::vector<std::string_view> kept;
  for (const auto part : std::views::split(name, '.')) {
    const std::string_view text(part);
    if (text != "_orig_mod" && (text != "module" || !kept.empty())) kept.push_back(text);
  }
  return Join(kept, ".");
}

std::unexpected<Error> NotFloat(std::string_view name, DType type) {
  return Invalid("tensor {} has {}; save it as f32, f16, bf16, f64 or f8", Quoted(name),
                 type == DType::kOpaque ? "an unusual type" : Format("the type {}", Name(type)));
}

}  // namespace

Result<StateDict> StateDict::Create(NamedTensors tensors, const Metadata& metadata) {
  StateDict dict;
  for (auto& [name, tensor] : tensors) {
    const auto [entry, fresh] =
        dict.entries_.emplace(Unwrapped(name), std::make_shared<Entry>(name, std::move(tensor)));
    if (!fresh) {
      return Invalid("tensors {} and {} are one name under different wrappers; keep one",
                     Quoted(entry->second->name), Quoted(name));
    }
    dict.unused_.insert(entry->first);
  }
  for (const auto& [alias, stored] : metadata) {
    if (tensors.contains(stored))
      dict.entries_.emplace(Unwrapped(alias), dict.entries_.at(Unwrapped(stored)));
  }
  dict.unused_names_ = dict.entries_ | std::views::keys | std::ranges::to<std::set>();
  return dict;
}

const std::string& StateDict::StoredName(std::string_view name) const {
  return entries_.at(Unwrapped(name))->name;
}

std::string StateDict::Child(std::string_view module, std::string_view name) {
  return Format("{}{}{}", module, module.empty() || module.ends_with('.') ? "" : ".", name);
}

const Shape* StateDict::FindShape(std::string_view name) const {
  const auto found = entries_.find(Unwrapped(name));
  return found == entries_.end() ? nullptr : &found->second->tensor.shape;
}

Result<Extent> StateDict::ExtentOf(std::string_view name) const {
  const Shape* shape = FindShape(name);
  if (shape == nullptr) {
    return Invalid("there is no tensor {}; the file has {}", Quoted(name),
                   Abridged(entries_ | std::views::keys | std::views::transform(Quoted)));
  }
  if (const DType type = entries_.at(Unwrapped(name))->tensor.type; !IsFloat(type))
    return NotFloat(name, type);
  if (shape->size() != 2 || Elements(*shape) == 0) {
    return Invalid("tensor {} has shape {}; it needs to be a matrix that is not empty",
                   Quoted(name), ShapeText(*shape));
  }
  return Extent{(*shape)[0], (*shape)[1]};
}

Result<Parameter> StateDict::Take(std::string_view name, const Shape& shape,
                                  std::string_view meaning) {
  const auto found = entries_.find(Unwrapped(name));
  if (found == entries_.end()) {
    return Invalid("there is no tensor {}; it is needed, with shape {} ({})", Quoted(name),
                   ShapeText(shape), meaning);
  }
  const auto& [own_name, tensor] = *found->second;
  if (!IsFloat(tensor.type)) return NotFloat(own_name, tensor.type);
  if (tensor.shape != shape) {
    return Invalid("tensor {} has shape {}; it needs {} ({})", Quoted(own_name),
                   ShapeText(tensor.shape), ShapeText(shape), meaning);
  }

  std::vector<float> values = tensor.view().ToFloats();
  if (std::ranges::any_of(values, [](float value) { return std::isnan(value); })) {
    return Invalid("tensor {} holds nan; a weight needs to be a number", Quoted(own_name));
  }
  unused_.erase(Unwrapped(own_name));
  unused_names_.erase(found->first);
  return Parameter{own_name, {shape.size() == 1 ? 1 : shape[0], shape.back()}, std::move(values)};
}

bool StateDict::Ignore(std::string_view name) {
  const std::string own = Unwrapped(name);
  const auto named = [&](const std::string& at) {
    return at == own || at.starts_with(Child(own, ""));
  };
  if (own.empty()) return false;
  std::erase_if(unused_, named);
  std::erase_if(unused_names_, named);
  return std::erase_if(entries_, [&](const auto& entry) { return named(entry.first); }) > 0;
}

bool StateDict::UsesAnyOf(std::string_view module) const {
  return std::ranges::any_of(entries_ | std::views::keys, [&](const std::string& name) {
    return name.starts_with(Child(module, "")) && !unused_names_.contains(name);
  });
}

}  // namespace rondo
