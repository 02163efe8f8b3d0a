//! Code that its own program is known to hash or to copy elsewhere, and so must not be patched.

use std::ops::Range;

use callscope_elf::Elf;
use callscope_model::FileAddress;

use crate::callees::pointer_at;

/// The symbols around the code of a FIPS module, which checks its own hash as it starts. They are
/// BoringSSL's and AWS-LC's, OpenSSL's, and wolfCrypt's.
const HASHED_BETWEEN: [(&str, &str); 3] = [
    ("BORINGSSL_bcm_text_start", "BORINGSSL_bcm_text_end"),
    ("FIPS_text_start", "FIPS_text_end"),
    ("wolfCrypt_FIPS_first", "wolfCrypt_FIPS_last"),
];
/// V8 copies or maps its builtins next to its generated code, to reach them by short calls.
const V8_BUILTINS: &str = "v8_Default_embedded_blob_code_";
const V8_BUILTINS_SIZE: &str = "v8_Default_embedded_blob_code_size_";
/// Where the bounds of the hashed code are in `.go.fipsinfo`, after a magic number, the hash and a
/// pointer. See `Linkinfo` in Go's `crypto/internal/fips140/check`.
const GO_FIPS_TEXT: u64 = 16 + 32 + 8;

pub(crate) fn sealed_ranges(elf: &Elf) -> Vec<Range<FileAddress>> {
    // Assembly gives such marks no type, and so they may be labels and not symbols.
    let labels = elf.labels();
    let address_of = |name: &str| {
        let symbol = elf.symbols_named(name).next().map(|symbol| symbol.address);
        symbol.or_else(|| labels.iter().find(|(it, _)| it.as_str() == name).map(|(_, at)| *at))
    };
    let between = |(start, end)| Some(address_of(start)?..address_of(end)?);
    let mut ranges: Vec<_> = HASHED_BETWEEN.into_iter().filter_map(between).collect();
    if let Some(start) = address_of(V8_BUILTINS)
        && let Some(size_at) = address_of(V8_BUILTINS_SIZE)
        && let Some(size) = elf.bytes_from(size_at).and_then(<[u8]>::first_chunk)
    {
        ranges.push(start..start.saturating_add(u32::from_le_bytes(*size).into()));
    }
    ranges.extend(go_fips_module(elf));
    ranges
}

/// Whether Go checks the hash depends on `GODEBUG` at run time, so the module is always sealed.
fn go_fips_module(elf: &Elf) -> Option<Range<FileAddress>> {
    let info = elf.sections().iter().find(|section| &*section.name == ".go.fipsinfo")?;
    let bounds = info.range().start + GO_FIPS_TEXT;
    Some(pointer_at(elf, bounds)?..pointer_at(elf, bounds + 8)?)
}
