//! TLS for every HTTP client.

use std::sync::Arc;

use ureq::tls::{RootCerts, TlsConfig};

/// Trusts the host's own certificates, so that a private mirror or server works.
pub fn config() -> TlsConfig {
    // ring builds in seconds; the provider that rustls prefers needs a second C library.
    #[allow(deprecated)]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto).build()
}
