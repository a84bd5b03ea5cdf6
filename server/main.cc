// rondo-server's flags.
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <limits>
#include <map>

#include "base/format.h"
#include "base/version.h"
#include "server/rpc/http/origins.h"
#include "server/rpc/socket_file.h"
#include "server/server.h"
#include "server/telemetry/log.h"

namespace rondo {
namespace {

// gRPC and the metrics server would each give another meaning to an address without a port.
CLI::Validator HostAndPort() {
  return {[](const std::string& address) {
            const size_t colon = address.rfind(':');
            const std::string host = address.substr(0, colon);
            const bool bracketed = host.starts_with('[') && host.ends_with(']');
            const bool sound =
                colon != std::string::npos && colon > 0 &&
                (bracketed || host.find_first_of(":[]") == std::string::npos) &&
                address.find_first_not_of("0123456789", colon + 1) == std::string::npos &&
                CLI::Range(0, 65535)(address.substr(colon + 1)).empty();
            return sound ? ""
                         : "needs HOST:PORT, such as localhost:50051, 0.0.0.0:50051 or [::1]:50051";
          },
          "HOST:PORT"};
}

CLI::Validator ListenAddresses() {
  return {[](const std::string& text) {
            const std::vector<std::string> addresses = SplitAddresses(text);
            const auto is_socket = [](auto& at) { return SocketPath(at).has_value(); };
            const auto is_sound = [&](auto& at) {
              return is_socket(at) || HostAndPort()(at).empty();
            };
            if (std::ranges::count_if(addresses, is_socket) > 1)
              return "takes one unix:PATH at most";
            return !addresses.empty() && std::ranges::all_of(addresses, is_sound)
                       ? ""
                       : "needs HOST:PORT or unix:PATH, or several with commas, such as "
                         "127.0.0.1:50051,[::1]:50051,unix:/run/rondo.sock";
          },
          "ADDRESSES"};
}

CLI::Validator SecondsOrZero() {
  return {[](const std::string& text) {
            double seconds = -1;
            CLI::detail::lexical_cast(text, seconds);
            const bool sound = seconds == 0 || (seconds >= 0.01 && seconds <= 1e8);
            return sound ? "" : "needs seconds from 0.01 to 1e8, or 0";
          },
          "SECONDS"};
}

CLI::Option* AddSeconds(CLI::App& app, const char* flag, Seconds& to, const char* help) {
  return app.add_option_function<double>(
                flag, [&](double given) { to = Seconds(given); }, help)
      ->default_str(Format("{:g}", to.count()));
}

void AddLimits(CLI::App& app, ServerOptions& options) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const CLI::Range positive(int64_t{1}, kLargest, "");
  const CLI::AsSizeValue size(false);
  app.option_defaults()->group("Limits");
  app.add_option("--max-steps", options.limits.steps, "Steps in a request")->check(positive);
  app.add_option("--max-batch", options.limits.batch, "Sequences in a request")->check(positive);
  app.add_option("--max-memory-bytes", options.devices.host_memory,
                 "Host memory of the whole server: by default its container's limit, or the host's")
      ->transform(size)
      ->check(CLI::Range(int64_t{256} << 20, int64_t{1} << 60, ""))
      ->option_text("SIZE");
  app.add_option("--max-message-bytes", options.limits.message_bytes,
                 "Size of a request or a reply; by default no more than 1/16 of the memory")
      ->transform(size)
      ->check(positive)
      ->option_text("SIZE [256MiB]");
  app.add_option("--max-queue", options.devices.each.max_jobs, "Requests that a device holds")
      ->check(positive);
  app.add_option("--max-queue-bytes", options.devices.each.max_bytes,
                 "Size of the requests that a device holds, with their replies until those are "
                 "written; by default no more than 1/8 of the memory")
      ->transform(size)
      ->check(CLI::PositiveNumber)
      ->option_text("SIZE [2GiB]");
  AddSeconds(app, "--max-queue-seconds", options.devices.each.max_backlog,
             "If a queue stays busy this long, it takes only this much work; 0 for any")
      ->check(SecondsOrZero());
  app.add_option("--max-model-bytes", options.max_model_bytes, "Size of a model's files")
      ->transform(size)
      ->check(CLI::PositiveNumber)
      ->option_text("SIZE [4GiB]");
  app.add_option("--max-resumed-versions", options.max_resumed_versions,
                 "Versions of a model that are loaded only for sequences that resume, and as many "
                 "again under earlier configs")
      ->check(CLI::Range(0, 1024));
  app.add_option("--max-sequences", options.devices.each.max_sequences,
                 "Live sequences that a device holds")
      ->check(CLI::Range(1, 10'000'000));
  app.add_option("--idle-seconds", options.idle_seconds,
                 "How long a live sequence lasts without a message, and an unused trainer keeps "
                 "its place from new ones; 0 for ever")
      ->check(SecondsOrZero());
  app.add_option("--max-connection-seconds", options.listener.connection_seconds,
                 "When a client is asked to connect anew for its new calls; 0 for never")
      ->check(CLI::Range(0, 86400));
  app.add_option(
         "--max-device-bytes", options.devices.memory_limit,
         "Memory that a device uses: by default all of a GPU's; CPUs share half of the memory")
      ->transform(size)
      ->check(CLI::PositiveNumber)
      ->option_text("SIZE");
  app.add_option("--max-caller-sequences", options.max_caller_sequences,
                 "Live sequences of one caller; 0 for no limit of its own")
      ->check(CLI::Range(0, 100'000'000));
  app.add_option("--max-tape-bytes", options.tapes.max_bytes,
                 "Memory that all tapes hold; by default no more than 1/4 of the memory")
      ->transform(size)
      ->option_text("SIZE [1GiB]");
  app.add_option("--max-caller-tape-bytes", options.tapes.max_bytes_per_caller,
                 "Memory that one caller's tapes hold; 0 for no limit of its own")
      ->transform(size)
      ->option_text("SIZE");
  AddSeconds(app, "--tape-seconds", options.tapes.max_age, "How long a tape waits for its Backward")
      ->check(CLI::Range(0.001, 1e8));
  app.add_option("--max-trainers", options.max_trainers, "Trainers that exist at once")
      ->check(CLI::Range(1, 1024));
  app.add_option("--max-caller-trainers", options.max_caller_trainers,
                 "Trainers of one caller; 0 for no limit of its own")
      ->check(CLI::Range(0, 1024));
}

// Lowers those limits that were not given to their share of the memory.
void FitToMemory(const CLI::App& app, ServerOptions& options) {
  const auto fit = [&](const char* flag, int64_t& limit, int64_t parts) {
    if (app.count(flag) == 0) limit = std::min(limit, options.devices.host_memory / parts);
  };
  fit("--max-message-bytes", options.limits.message_bytes, 16);
  fit("--max-queue-bytes", options.devices.each.max_bytes, 8);
  fit("--max-tape-bytes", options.tapes.max_bytes, 4);
}

void AddTraining(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Training");
  CLI::Option* training = app.add_flag("--allow-training", options.allow_training,
                                       "Let callers train copies of models");
  app.add_flag("--allow-publishing", options.allow_publishing,
               "Let trainers add versions to the folder of models")
      ->needs(training);
  app.add_option("--checkpoints", options.checkpoints, "The folder of trainers' checkpoints")
      ->option_text("DIR")
      ->needs(training);
}

void AddSharedMemory(CLI::App& app, ServerOptions& options) {
  const CLI::AsSizeValue size(false);
  app.option_defaults()->group("Shared memory");
  app.add_flag("--allow-shared-memory", options.allow_shared_memory,
               "Let clients on this host pass streams and tensors in shared memory");
  app.add_option("--max-regions", options.regions.max_regions,
                 "Regions that are registered at once, and as many links and blocks")
      ->check(CLI::Range(1, 65536));
  app.add_option("--max-caller-regions", options.regions.max_per_owner,
                 "The same for one caller; 0 for no limit of its own")
      ->check(CLI::Range(0, 65536));
  app.add_option("--max-shared-bytes", options.blocks.max_bytes,
                 "Clients' memory that the server maps")
      ->transform(size)
      ->check(CLI::PositiveNumber)
      ->option_text("SIZE [64GiB]");
  app.add_option("--max-caller-shared-bytes", options.blocks.max_caller_bytes,
                 "The same for one caller; 0 for no limit of its own")
      ->transform(size)
      ->option_text("SIZE");
}

void AddAccess(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Access");
  const auto add_file = [&](const char* flag, std::filesystem::path& path, const char* help) {
    return app.add_option(flag, path, help)->check(CLI::ExistingFile)->option_text("FILE");
  };
  CLI::Option* certificate = add_file("--tls-certificate", options.tls.certificate,
                                      "The server's chain of certificates, in PEM");
  certificate->needs(add_file("--tls-key", options.tls.key, "Its private key")->needs(certificate));
  add_file("--tls-client-ca", options.tls.client_authority,
           "Clients need a certificate from this authority")
      ->needs(certificate);
  add_file("--tokens", options.tokens, "Callers need a token from it: a line is NAME RIGHTS TOKEN");
  app.add_option("--probe-listen", options.listener.probe_address,
                 "Where health checks are answered too, without TLS")
      ->check(HostAndPort());
}

void AddHttp(CLI::App& app, ServerOptions& options) {
  const CLI::Validator origin(
      [](const std::string& text) {
        return http::Origins::IsSound(text)
                   ? ""
                   : "needs *, or an origin in lower case with no path, such as "
                     "https://app.example.com";
      },
      "");
  app.option_defaults()->group("HTTP");
  CLI::Option* listen =
      app.add_option("--http-listen", options.http_listen,
                     "Where REST, WebSockets and the page are served; by default nowhere")
          ->check(HostAndPort());
  app.add_option("--http-allow-origin", options.http_origins,
                 "Other sites whose pages may call the server, with commas, or * for all")
      ->delimiter(',')
      ->take_all()
      ->check(origin)
      ->option_text("ORIGINS")
      ->needs(listen);
}

void AddTracing(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Tracing");
  app.add_option("--otlp-endpoint", options.otlp.endpoint,
                 "The collector that gets spans, by OTLP over gRPC, such as http://localhost:4317; "
                 "by default none")
      ->envname("OTEL_EXPORTER_OTLP_ENDPOINT")
      ->type_name("URL");
  app.add_option("--otlp-ca", options.otlp.authority,
                 "The authority of its certificate; by default the system's")
      ->envname("OTEL_EXPORTER_OTLP_CERTIFICATE")
      ->type_name("FILE");
  app.add_option("--otlp-headers", options.otlp.headers, "Sent to it: KEY=VALUE, with commas")
      ->envname("OTEL_EXPORTER_OTLP_HEADERS");
  app.add_option("--trace-service-name", options.otlp.service_name,
                 "What traces call this server; by default rondo")
      ->envname("OTEL_SERVICE_NAME");
  app.add_option("--trace-attributes", options.otlp.attributes,
                 "What else they say of it: KEY=VALUE, with commas")
      ->envname("OTEL_RESOURCE_ATTRIBUTES");
  app.add_option("--trace-ratio", options.tracing.sampling.ratio,
                 "The share that is traced, of the requests that have no traceparent")
      ->envname("OTEL_TRACES_SAMPLER_ARG")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("--max-traced-messages", options.tracing.sampling.max_messages,
                 "Messages of streams that are traced under one parent, or with none in one stream")
      ->check(CLI::Range(0, 1'000'000'000));
  AddSeconds(app, "--slow-request-seconds", options.tracing.slow,
             "A request that takes this long is logged with its breakdown; 0 for none")
      ->check(CLI::Range(0.0, 1e8));
}

int Main(int argc, char** argv) {
  ServerOptions options;
  std::string gpu_kernels = "auto";
  std::string log_format = "text";
  std::string log_level = "info";
  CLI::App app("Serves recurrent networks over gRPC and HTTP, forward and backward.",
               "rondo-server");
  app.set_version_flag("--version", "rondo-server " + VersionLine());
  app.option_defaults()->take_last();  // So that an image's own flags can be overridden.
  app.add_option("--models", options.models, "The folder of models")->required()->type_name("DIR");
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", options.listener.addresses,
                 "Where gRPC listens: HOST:PORT or unix:PATH, or several with commas; port 0 takes "
                 "a free one")
      ->check(ListenAddresses());
  app.add_option("--metrics-listen", options.metrics_listen, "Where /metrics is served")
      ->check(HostAndPort());
  app.add_option("--devices", options.devices.list, "auto, or a list of cpu, cuda and cuda:N");
  const std::map<std::string, cuda::Kernels> kernels = {{"auto", cuda::Kernels::kAuto},
                                                        {"portable", cuda::Kernels::kPortable},
                                                        {"cudnn", cuda::Kernels::kCudnn}};
  app.add_option("--gpu-kernels", gpu_kernels, "Ours, ours without Hopper's features, or cuDNN's")
      ->check(CLI::IsMember(kernels));
  app.add_option("--cpu-threads", options.devices.cpu_threads,
                 "Threads for computing on the CPU; 0 for one on each processor")
      ->check(CLI::Range(0, 4096));
  app.add_option("--poll-seconds", options.poll_seconds,
                 "How often the folder of models is looked at for changes; 0 for never")
      ->check(SecondsOrZero());
  app.add_option("--drain-seconds", options.drain_seconds,
                 "How long the server may take to finish its requests and exit after SIGTERM")
      ->check(CLI::Range(0, 86400));
  app.add_option("--stuck-seconds", options.devices.stuck_seconds,
                 "How long a device may make no progress before the server ends; 0 for ever, and "
                 "by default 30 for a GPU and for ever for a CPU")
      ->check(SecondsOrZero());
  app.add_option("--keepalive-seconds", options.listener.keepalive_seconds,
                 "How often a quiet client is pinged, and how long it has to answer")
      ->check(CLI::Range(1, 86400));
  app.add_option("--log-format", log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", log_level)
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  AddHttp(app, options);
  AddTracing(app, options);
  AddLimits(app, options);
  AddTraining(app, options);
  AddSharedMemory(app, options);
  AddAccess(app, options);
  CLI11_PARSE(app, argc, argv);

  FitToMemory(app, options);
  options.devices.gpu_kernels = kernels.at(gpu_kernels);
  StartLogging(log_format == "json" ? LogFormat::kJson : LogFormat::kText,
               spdlog::level::from_str(log_level));
  const Status status = RunServer(options);
  if (!status) spdlog::critical("{}", status.error().message);
  return status ? 0 : 1;
}

}  // namespace
}  // namespace rondo

int main(int argc, char** argv) { return rondo::Main(argc, argv); }
