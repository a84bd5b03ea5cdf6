// The flags of `rondo`.
#include <absl/strings/ascii.h>

#include <CLI/CLI.hpp>
#include <map>
#include <print>

#include "base/format.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cli/commands.h"
#include "client/cli/output_files.h"
#include "files/file.h"

namespace rondo::cli {
namespace {

// A server that accepts a connection and says nothing would otherwise hang a quick question.
constexpr std::chrono::seconds kQuestionTimeout(10);

constexpr const char* kModelHelp = "NAME, or NAME/VERSION for one version";

CLI::Range Count() { return {1, 10'000'000, ""}; }

void AddOutputs(CLI::App& pass, const std::string& help, std::vector<OutputFile>& outputs) {
  const auto add = [&outputs](const char* flag, const std::string& path,
                              const std::string& output) {
    const Status sound = CheckOutputName(path);
    if (!sound) throw CLI::ValidationError(flag, sound.error().message);
    outputs.push_back({path, output});
  };
  using Texts = std::vector<std::string>;
  const auto add_files = [=](const Texts& paths) {
    for (const std::string& path : paths) add("--output", path, "");
  };
  const auto add_named = [=](const Texts& pairs) {
    for (const std::string& pair : pairs) {
      const size_t at = pair.find('=');
      if (at == 0 || at >= pair.size() - 1) throw CLI::ValidationError("--save", "give NAME=FILE");
      add("--save", pair.substr(at + 1), pair.substr(0, at));
    }
  };
  pass.add_option_function<Texts>("-o,--output", add_files, help)
      ->allow_extra_args(false)
      ->option_text("FILE");
  pass.add_option_function<Texts>("--save", add_named, "As --output, for the output of that name")
      ->allow_extra_args(false)
      ->option_text("NAME=FILE");
  pass.final_callback([&outputs] {
    if (outputs.empty()) throw CLI::RequiredError("--output");
  });
}

// For the commands that also take tables and recordings.
void AddFormats(CLI::App& pass, FileCall& call) {
  CsvOptions& csv = call.csv;
  pass.add_option("--columns", csv.columns, "Of a CSV file: which to take, by name or from 1")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->option_text("NAME,...");
  pass.add_flag_callback(
          "--header", [&csv] { csv.header = true; }, "Its first row has names")
      ->excludes(
          pass.add_flag_callback("--no-header", [&csv] { csv.header = false; }, "It has values"));
  const auto add_mark = [&](const char* flag, std::optional<char>& to,
                            const std::vector<std::string>& marks, const char* help) {
    const auto take = [&to](const std::string& mark) { to = mark == "tab" ? '\t' : mark[0]; };
    pass.add_option_function<std::string>(flag, take, help)
        ->check(CLI::IsMember(marks))
        ->option_text("MARK");
  };
  add_mark("--delimiter", csv.delimiter, {",", ";", "|", " ", "tab"},
           "Between its cells: a comma, semicolon, bar, space or tab; by default as it shows");
  add_mark("--decimal", csv.decimal, {".", ","}, "Its decimal point or comma, likewise");
  pass.add_option("--delay", call.delay,
                  "By which a model from audio to audio lags, unless it is a pipeline")
      ->check(CLI::Range(0, 10'000'000, ""))
      ->option_text("SAMPLES");
}

CLI::App* AddPass(CLI::App& app, const std::string& name, const std::string& help, FileCall& call) {
  CLI::App* pass = app.add_subcommand(name, help);
  pass->add_option("model", call.model, kModelHelp)->required();
  const bool only_tensors = name == "backward";
  const std::string files =
      only_tensors ? "A safetensors, .npz or .npy file"
                   : "A safetensors, .npz or .npy file, a .csv file with a row for each step, or "
                     "audio such as .wav, .flac or .ogg";
  pass->add_option("-i,--input", call.input, files)->required()->type_name("FILE");
  AddOutputs(
      *pass,
      only_tensors ? files : "The same. Give it twice for a pipeline's audio and its other outputs",
      call.outputs);
  if (!only_tensors) AddFormats(*pass, call);
  CLI::Option* batch_first = pass->add_flag("--batch-first", call.batch_first,
                                            "x, y and their gradients begin with [batch, steps]");
  pass->add_flag(
          "--time-first", call.time_first,
          "They begin with [steps, batch], which is the default unless the model is batch-first")
      ->excludes(batch_first);
  return pass;
}

void AddMilliseconds(CLI::App& app, const std::string& help, double least, load::Seconds& to) {
  app.add_option_function<double>(
         "--interval-ms", [&](double ms) { to = load::Seconds(ms / 1e3); }, help)
      ->check(CLI::Range(least, 1e7))
      ->option_text(Format("MS [{:g}]", to.count() * 1e3));
}

void AddSnapshotSteps(CLI::App& app, StreamOptions& options) {
  app.add_option(
         "--snapshot-steps", options.snapshot_steps,
         "Steps between a sequence's snapshots, which is the most that a resumption replays")
      ->check(Count());
}

CLI::App* AddStream(CLI::App& app, FileCall& call, Playback& playback) {
  CLI::App* stream =
      AddPass(app, "stream", "As forward, with each row or channel a live sequence", call);
  stream
      ->add_option("--chunk", playback.chunk,
                   "Steps in a message, by default 1; or samples of audio, by default many, or "
                   "those of --interval-ms")
      ->check(Count());
  stream->option_defaults()->always_capture_default();
  AddMilliseconds(*stream, "The time from one chunk to the next", 0, playback.interval);
  stream->add_option("--streams", playback.streams, "Calls that share the rows")->check(Count());
  AddSnapshotSteps(*stream, playback.stream);
  return stream;
}

CLI::App* AddExplain(CLI::App& app, Question& question) {
  CLI::App* explain = app.add_subcommand("explain", "Show a model's graph, and time its kernels");
  explain->add_option("model", question.model, kModelHelp)->required();
  explain->add_option("--streams", question.streams, "Sequences that the kernels are timed for")
      ->check(Count())
      ->capture_default_str();
  explain
      ->add_option("--shape", question.shapes, "An input's shape, where the model leaves it open")
      ->allow_extra_args(false)
      ->option_text("NAME=SIZE,...");
  explain->add_option("--device", question.device,
                      "As `rondo models` names it; by default the first");
  return explain;
}

CLI::App* AddBench(CLI::App& app, load::Load& load) {
  CLI::App* bench = app.add_subcommand("bench", "Measure a model's latency under a steady load");
  bench->add_option("model", load.model, kModelHelp)->required();
  static const std::map<std::string, load::Method> methods = {
      {"stream", load::Method::kStream},
      {"forward", load::Method::kForward},
      {"backward", load::Method::kBackward}};
  bench
      ->add_option_function<std::string>(
          "--method", [&](const std::string& name) { load.method = methods.at(name); })
      ->check(CLI::IsMember(methods))
      ->default_str("stream");
  bench->option_defaults()->always_capture_default();
  bench->add_option("--sequences", load.sequences, "Sequences in all")->check(Count());
  bench->add_option("--batch", load.batch, "Sequences that share a call and its messages")
      ->check(Count());
  bench->add_option("--steps", load.steps, "Steps of each sequence in a message")->check(Count());
  bench->add_option("--width", load.width, "Values in a step, for a graph that leaves that open")
      ->check(Count())
      ->default_str("");
  AddMilliseconds(*bench, "The time between a call's messages", 0.001, load.interval);
  const auto add_seconds = [&](const char* flag, load::Seconds& to, const char* help) {
    bench->add_option_function<double>(
             flag, [&to](double s) { to = load::Seconds(s); }, help)
        ->check(CLI::Range(0.001, 1e6))
        ->default_str(Format("{:g}", to.count()));
  };
  add_seconds("--seconds", load.duration, "How long the load lasts");
  add_seconds("--grace-seconds", load.grace, "How much longer a load that is behind may take");
  AddSnapshotSteps(*bench, load.stream);
  return bench;
}

// The token never stands on a command line, which other users of the machine can read.
void AddAccess(CLI::App& app, Access& access) {
  const auto add_file = [&](const char* flag, const char* variable, const char* help, auto take) {
    const auto read = [=](const std::string& path) {
      const Result<std::string> text = ReadFile(path);
      if (!text) throw CLI::ValidationError(flag, text.error().message);
      take(*text);
    };
    return app.add_option_function<std::string>(flag, read, help)
        ->envname(variable)
        ->type_name("FILE");
  };
  const auto tls = [&]() -> Access::Tls& {
    return access.tls ? *access.tls : access.tls.emplace();
  };
  app.add_flag_callback("--tls", tls, "Use TLS, with the system's authorities")
      ->envname("RONDO_TLS");
  add_file("--tls-ca", "RONDO_TLS_CA", "Use TLS, with this authority",
           [=](auto& text) { tls().authority = text; });
  CLI::Option* certificate =
      add_file("--tls-certificate", "RONDO_TLS_CERTIFICATE", "For mutual TLS",
               [=](auto& text) { tls().certificate = text; });
  certificate->needs(add_file("--tls-key", "RONDO_TLS_KEY", "Its private key", [=](auto& text) {
                       tls().key = text;
                     })->needs(certificate));
  if (const char* token = std::getenv("RONDO_TOKEN")) access.token = token;
  add_file(
      "--token-file", "RONDO_TOKEN_FILE", "Holds a bearer token, as RONDO_TOKEN may",
      [&](auto& text) { access.token = absl::StripAsciiWhitespace(WithoutByteOrderMark(text)); });
}

int Main(int argc, char** argv) {
  CLI::App app("Calls a Rondo server.", "rondo");
  app.set_version_flag("--version", "rondo " + VersionLine());
  app.require_subcommand(0, 1)->fallthrough();
  std::string server(kDefaultAddress);
  std::optional<double> timeout;
  const CLI::Option* server_flag =
      app.add_option("--server", server, "HOST:PORT or unix:PATH, or several with commas")
          ->envname("RONDO_SERVER")
          ->capture_default_str();
  app.add_option("--timeout", timeout, "Seconds that a call, or a stream's resumption, may take")
      ->check(CLI::Range(1e-6, 1e6));
  std::string traceparent;
  app.add_option("--traceparent", traceparent, "Joins the server's spans to that W3C trace")
      ->envname("TRACEPARENT");
  Client::Options options;
  AddAccess(app, options.access);
  app.footer("These options may come before or after the command.");

  bool json = false;
  FileCall call;
  Playback playback;
  load::Load load;
  Question question;
  CLI::App* models = app.add_subcommand("models", "List the server's models, the refused ones too");
  models->add_flag("--json", json, "Print all that the server knows, as JSON");
  const CLI::App* reload =
      app.add_subcommand("reload", "Have the server read its folder of models now");
  const CLI::App* forward = AddPass(
      app, "forward",
      "From x, lengths, h0, c0 to y, hn, cn, or from a model's own inputs to its outputs", call);
  CLI::App* backward = AddPass(app, "backward",
                               "From the same and dy, dhn, dcn to gradients, or from a model's own "
                               "inputs and grad.<output> to grad.<input> and grad.<weight>",
                               call);
  backward
      ->add_option("--gradients", call.gradients,
                   "Which to return, such as dx,dh0 or grad.x; by default all")
      ->delimiter(',')
      ->allow_extra_args(false);
  const CLI::App* stream = AddStream(app, call, playback);
  const CLI::App* explain = AddExplain(app, question);
  const CLI::App* bench = AddBench(app, load);
  const CLI::App* doctor =
      app.add_subcommand("doctor", "Show the driver, the GPUs and the variant that fits");
  CLI11_PARSE(app, argc, argv);
  if (app.get_subcommands().empty()) {
    std::print(stderr, "{}", app.help());
    return 2;
  }

  if (*models || *doctor) options.timeout = kQuestionTimeout;
  if (timeout) {
    options.timeout = playback.stream.resume_timeout = load.stream.resume_timeout =
        load::Seconds(*timeout);
  }
  const TraceScope scope(traceparent);
  const Client client(server, options);
  Status status;
  if (*models) status = Models(client, json);
  if (*reload) status = Reload(client);
  if (*forward) status = Forward(client, call);
  if (*backward) status = Backward(client, call);
  if (*stream) status = Stream(client, call, playback);
  if (*explain) status = Explain(client, question);
  if (*bench) status = Bench(client, load);
  if (*doctor) status = Doctor(client, !server_flag->empty());
  if (status && std::fflush(stdout) != 0)
    status = Fail(Code::kInternal, "cannot write to standard output");
  if (!status) std::println(stderr, "rondo: {}", status.error().message);
  return status ? 0 : 1;
}

}  // namespace
}  // namespace rondo::cli

int main(int argc, char** argv) { return rondo::cli::Main(argc, argv); }
