use std::sync::Arc;

use bq_cdc_bigquery::{Client, ErrorKind};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use tokio_rustls::TlsAcceptor;

use crate::grpc_mock::ack;
use crate::rig::{Rig, appending, soon, table};

/// Mocks with a certificate for `name`, and a client that is told of its issuer.
pub async fn rig_certified_as(name: &str) -> Rig {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();

    #[allow(deprecated, reason = "the provider that the client uses")]
    let provider = rustls::crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.serialize_der().try_into().unwrap())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let mut rig = Rig::with_tls(Some(TlsAcceptor::from(Arc::new(config)))).await;
    rig.settings.ca_file = Some(rig.write("ca.pem", authority.pem()));
    rig
}

async fn assert_refused(rig: &Rig, cause: &str) {
    let client = rig.client();
    for error in [
        client.get_dataset("p", "d").await.unwrap_err(),
        client.create_stream(&table()).await.unwrap_err(),
        soon(appending(&client, None).next()).await.unwrap_err(),
    ] {
        assert_eq!(error.kind, ErrorKind::Transient, "{error}");
        assert!(error.message.contains(cause), "{error}");
    }
    assert!(rig.rest.seen().is_empty() && rig.grpc.creates.is_empty() && rig.grpc.appends.is_empty());
}

#[tokio::test]
async fn the_ca_file_is_trusted_by_both_apis() {
    let rig = rig_certified_as("127.0.0.1").await;
    let client = rig.client();
    assert_eq!(rig.token_of(&client).await, "token-1");
    let mut appender = appending(&client, None);
    rig.grpc.appends.accept().await.answer(ack(None));
    soon(appender.next()).await.unwrap().unwrap();
}

#[tokio::test]
async fn an_unknown_issuer_is_refused() {
    let mut rig = rig_certified_as("127.0.0.1").await;
    rig.settings.ca_file = None;
    assert_refused(&rig, "UnknownIssuer").await;
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    assert_refused(&rig_certified_as("other.test").await, "not valid for name").await;
}

#[tokio::test]
async fn a_ca_file_without_a_certificate_is_refused_at_once() {
    let mut rig = Rig::start().await;
    let garbled = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for path in [rig.dir.path().join("missing"), rig.write("text", "hello"), rig.write("garbled", garbled)] {
        rig.settings.ca_file = Some(path.clone());
        let error = Client::new(rig.settings.clone()).err().unwrap();
        assert_eq!(error.kind, ErrorKind::Invalid);
        assert!(error.message.contains(path.to_str().unwrap()), "{error}");
    }
}
