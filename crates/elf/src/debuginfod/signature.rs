//! The IMA signatures that `ima:enforcing` demands of a server's files.

use std::path::Path;
use std::{env, fs, io};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use webpki::EndEntityCert;

/// A digital signature, in the second version of the format.
const SIGNATURE_V2: [u8; 2] = [3, 2];
/// Those two bytes, the hash algorithm, a key id of four bytes and a length of two.
const HEADER_SIZE: usize = 9;

pub(super) fn cryptography() -> CryptoProvider {
    #[allow(deprecated, reason = "the alternative, aws-lc, is a large C build")]
    rustls::crypto::ring::default_provider()
}

/// Fails unless a certificate in `DEBUGINFOD_IMA_CERT_PATH` has signed `contents`.
pub(super) fn verify(contents: &[u8], hexadecimal: Option<&str>) -> io::Result<()> {
    let refuse = |why| Err(io::Error::other(format!("ima:enforcing is set, and {why}")));
    let Some(hexadecimal) = hexadecimal else { return refuse("the file has no signature") };
    let bytes = from_hexadecimal(hexadecimal).unwrap_or_default();
    if bytes.len() <= HEADER_SIZE || !bytes.starts_with(&SIGNATURE_V2) {
        return refuse("the file's signature is malformed");
    }
    let signature = &bytes[HEADER_SIZE..];
    let algorithms = cryptography().signature_verification_algorithms.all;
    for certificate in trusted_certificates() {
        let Ok(signer) = EndEntityCert::try_from(&certificate) else { continue };
        if algorithms.iter().any(|kind| signer.verify_signature(*kind, contents, signature).is_ok())
        {
            return Ok(());
        }
    }
    refuse("no certificate in DEBUGINFOD_IMA_CERT_PATH has signed the file")
}

fn from_hexadecimal(text: &str) -> Option<Vec<u8>> {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    text.as_bytes().chunks(2).map(byte).collect()
}

fn trusted_certificates() -> Vec<CertificateDer<'static>> {
    let folders = env::var_os("DEBUGINFOD_IMA_CERT_PATH").unwrap_or_default();
    let mut certificates = Vec::new();
    for folder in env::split_paths(&folders) {
        match fs::read_dir(&folder) {
            Ok(files) => certificates.extend(files.flatten().filter_map(|it| read(&it.path()))),
            Err(error) => log::info!("no certificates in {}: {error}", folder.display()),
        }
    }
    certificates
}

/// A certificate in PEM or DER.
fn read(path: &Path) -> Option<CertificateDer<'static>> {
    if !["pem", "der", "crt", "cer", "cert"].contains(&path.extension()?.to_str()?) {
        return None;
    }
    let bytes = fs::read(path).ok()?;
    Some(CertificateDer::from_pem_slice(&bytes).unwrap_or_else(|_| bytes.into()))
}
