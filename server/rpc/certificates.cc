#include "server/rpc/certificates.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/ssl.h>

#include "base/text.h"
#include "files/file.h"

namespace rondo {
namespace {

namespace tls = grpc::experimental;

// No session is resumed, so each connection is checked against the present files.
void Configure(SSL_CTX* context, bool checks_clients) {
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM");  // For TLS 1.2, as gRPC has.
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  if (checks_clients)
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
}

// gRPC would take the files that this refuses, and then fail every handshake.
Result<std::shared_ptr<SSL_CTX>> MakeContext(const Certificates::Files& files) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  Configure(context.get(), !files.client_authority.empty());
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(context.get(), files.certificate.c_str()) != 1) {
    return Invalid("{} holds no certificate in PEM (--tls-certificate)",
                   JsonString(files.certificate.native()));
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return Invalid("{} is not the certificate's private key, in PEM and unencrypted (--tls-key)",
                   JsonString(files.key.native()));
  }
  if (!files.client_authority.empty() &&
      SSL_CTX_load_verify_file(context.get(), files.client_authority.c_str()) != 1) {
    return Invalid("{} holds no certificate in PEM (--tls-client-ca)",
                   JsonString(files.client_authority.native()));
  }
  return context;
}

}  // namespace

Certificates::Certificates(Files files)
    : files_(std::move(files)), provider_(std::make_shared<tls::InMemoryCertificateProvider>()) {}

Result<std::unique_ptr<Certificates>> Certificates::Open(Files files) {
  std::unique_ptr<Certificates> certificates(new Certificates(std::move(files)));
  RONDO_TRY(certificates->Refresh());
  return certificates;
}

Result<bool> Certificates::Refresh() {
  decltype(texts_) texts;
  auto& [certificate, key, authority] = texts;
  RONDO_ASSIGN(certificate, ReadFile(files_.certificate));
  RONDO_ASSIGN(key, ReadFile(files_.key));
  if (!files_.client_authority.empty()) {
    RONDO_ASSIGN(authority, ReadFile(files_.client_authority));
  }
  if (texts == texts_ && !key.empty()) return false;
  RONDO_ASSIGN(std::shared_ptr<SSL_CTX> context, MakeContext(files_));
  absl::Status status = provider_->UpdateIdentityKeyCertPair(
      std::vector<tls::IdentityKeyOrSignerCertPair>{{key, certificate}});
  if (!authority.empty()) status.Update(provider_->UpdateRoot(authority));
  if (!status.ok()) return Invalid("gRPC refuses the certificates: {}", status.message());
  texts_ = std::move(texts);
  const std::scoped_lock lock(mutex_);
  context_ = std::move(context);
  return true;
}

std::shared_ptr<SSL_CTX> Certificates::Context() const {
  const std::scoped_lock lock(mutex_);
  return context_;
}

std::shared_ptr<grpc::ServerCredentials> Certificates::Credentials() const {
  tls::TlsServerCredentialsOptions options = *tls::TlsServerCredentialsOptions::Create(provider_);
  if (!files_.client_authority.empty()) {
    options.set_root_certificate_provider(provider_);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

}  // namespace rondo
