#include "server/rpc/http/socket.h"

#include <arpa/inet.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

namespace rondo::http {
namespace {

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

Socket::Step StepOf(ssize_t result, Socket::Outcome waiting) {
  if (result > 0) return {.bytes = static_cast<size_t>(result)};
  return {result < 0 && (errno == EAGAIN || errno == EINTR) ? waiting : Socket::Outcome::kEnded};
}

std::string TextOf(const ASN1_STRING* given) {
  unsigned char* bytes = nullptr;
  const int size = ASN1_STRING_to_UTF8(&bytes, given);
  std::string text = size > 0 ? std::string(reinterpret_cast<const char*>(bytes), size) : "";
  OPENSSL_free(bytes);
  return text;
}

std::string TextOf(const GENERAL_NAME& name) {
  if (name.type == GEN_DNS || name.type == GEN_EMAIL || name.type == GEN_URI)
    return TextOf(name.d.ia5);
  const int size = name.type == GEN_IPADD ? ASN1_STRING_length(name.d.ip) : 0;
  if (size != 4 && size != 16) return "other types of SAN";
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(size == 4 ? AF_INET : AF_INET6, ASN1_STRING_get0_data(name.d.ip), text.data(),
            text.size());
  return text.data();
}

}  // namespace

Socket::Socket(Descriptor descriptor, ssl_ctx_st* tls)
    : descriptor_(std::move(descriptor)), tls_(tls != nullptr ? SSL_new(tls) : nullptr, SSL_free) {
  SetOption(descriptor_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  // Or megabytes would have to drain before a slow reader's progress showed.
  SetOption(descriptor_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, 64 << 10);
  if (tls == nullptr) return;
  broken_ = !tls_ || SSL_set_fd(tls_.get(), descriptor_.get()) != 1;
  if (!broken_) SSL_set_accept_state(tls_.get());
}

Socket::Step Socket::StepOfTls(int result, size_t bytes) {
  if (result == 1) return {.bytes = bytes};
  const int error = SSL_get_error(tls_.get(), result);
  if (error == SSL_ERROR_WANT_READ) return {Outcome::kNeedsReadable};
  if (error == SSL_ERROR_WANT_WRITE) return {Outcome::kNeedsWritable};
  broken_ = error != SSL_ERROR_ZERO_RETURN;
  return {Outcome::kEnded};
}

Socket::Step Socket::Read(std::span<char> to) {
  if (broken_) return {Outcome::kEnded};
  if (!tls_) return StepOf(recv(descriptor(), to.data(), to.size(), 0), Outcome::kNeedsReadable);
  ERR_clear_error();
  size_t bytes = 0;
  const int result = SSL_read_ex(tls_.get(), to.data(), to.size(), &bytes);
  return StepOfTls(result, bytes);
}

Socket::Step Socket::Write(std::string_view bytes) {
  if (broken_) return {Outcome::kEnded};
  if (!tls_) {
    return StepOf(send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL),
                  Outcome::kNeedsWritable);
  }
  ERR_clear_error();
  size_t written = 0;
  const int result = SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &written);
  return StepOfTls(result, written);
}

void Socket::EndOutput() {
  if (tls_ && !broken_) SSL_shutdown(tls_.get());
  tls_.reset();
  shutdown(descriptor(), SHUT_WR);
}

std::string Socket::CertificateName() const {
  const X509* certificate = tls_ ? SSL_get0_peer_certificate(tls_.get()) : nullptr;
  if (certificate == nullptr) return "";
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> names(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  if (sk_GENERAL_NAME_num(names.get()) > 0) return TextOf(*sk_GENERAL_NAME_value(names.get(), 0));
  const X509_NAME* subject = X509_get_subject_name(certificate);
  const int at = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  return at < 0 ? "" : TextOf(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, at)));
}

bool Socket::HasPeerLeft() const {
  pollfd asked{descriptor(), POLLRDHUP};
  return poll(&asked, 1, 0) > 0;
}

bool Socket::HasUnsentBytes() const {
  int bytes = 0;
  return ioctl(descriptor(), SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

}  // namespace rondo::http
